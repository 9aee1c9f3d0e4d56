import inspect
import re
from pathlib import Path

import pytest

import dragonlite as dg
from dragonlite.runtime.function import Function

TEXT = (Path(__file__).resolve().parents[2] / "docs/reference.md").read_text(encoding="utf-8")


def names_under(heading):
    """The first word of each piece of code in that section."""
    (section,) = [part for part in TEXT.split("\n## ") if part.startswith(f"`{heading}`\n")]
    return set(re.findall(r"`(\w+)[^`]*`", section))


@pytest.mark.parametrize(
    ("heading", "module"),
    [("dragonlite", dg), ("nn", dg.nn), ("updaters", dg.updaters), ("schedules", dg.schedules)],
)
def test_it_lists_every_public_name(heading, module):
    assert set(module.__all__) - names_under(heading) == set()


@pytest.mark.parametrize("kind", [dg.Workspace, Function])
def test_it_lists_every_method(kind):
    methods = {name for name, _ in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"}
    assert methods - names_under(kind.__name__) == set()
