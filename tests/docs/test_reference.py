import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest

import dragonlite as dg
from dragonlite.backends.cuda.settings import Settings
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


def test_it_lists_every_environment_variable():
    files = Path(dg.__file__).parent.rglob("*.py")
    code = "".join(file.read_text(encoding="utf-8") for file in files)
    read = set(re.findall(r'"((?:DRAGONLITE|GLOG)_\w+)"', code))
    read |= {f"DRAGONLITE_GPU_{field.name.upper()}" for field in fields(Settings)}
    listed = set(re.findall(r"^\| `((?:DRAGONLITE|GLOG)_\w+)`", TEXT, re.MULTILINE))
    assert listed == read | {"DRAGONLITE_VENV"}
