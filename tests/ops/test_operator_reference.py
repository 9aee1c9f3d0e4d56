"""docs/operators.md has every public operator, with its present signature."""

import inspect
import re
from pathlib import Path

from dragonlite import ops

PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()


def spelled(name):
    """Its signature, without annotations."""
    signature = inspect.signature(getattr(ops, name))
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return name + str(inspect.Signature(bare)).replace("'", '"')


def test_the_tables_list_exactly_the_public_operators():
    functions = PAGE[PAGE.index("## Arithmetic") :]
    listed = re.findall(r"^\| `(.*?)`", functions, re.MULTILINE)
    assert sorted(listed) == sorted(map(spelled, ops.__all__))


def test_the_example_runs(reference):
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    names = {}
    exec(example, names)
    assert "y" in names
