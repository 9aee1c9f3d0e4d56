"""Files of version 1 must open in every later release. Never write the samples again.

`version_1.txt` has each operator and updater of that version, with its settings. Only add to it.
"""

import dataclasses
import inspect
from pathlib import Path

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.core.archive import FUNCTION
from dragonlite.graph.op import Op
from dragonlite.graph.primitives.window import Window
from dragonlite.nn.updaters import setting_names
from dragonlite.ops.proposals import AnchorGrid, Proposals
from dragonlite.proto import graph_pb2
from dragonlite.runtime.saved import operators, reader
from dragonlite.runtime.saved.attributes import TYPES

FOLDER = Path(__file__).parent
PROMISED = {
    name: settings
    for name, *settings in map(str.split, (FOLDER / "version_1.txt").read_text().splitlines())
}
IMAGES, LABELS = np.sin(np.arange(3 * 2 * 6 * 7)).reshape(3, 2, 6, 7), [2, 0, 1]
#: What the function that was saved went on to give.
LOSSES = [1.077198, 0.924269, 0.834184]


def present_settings():
    """A scan's fields are in the schema."""
    kinds = operators.OPERATORS | {x.__name__: x for x in (AnchorGrid, Proposals, Window)}
    fields = {name: dataclasses.fields(kind) for name, kind in kinds.items()} | {"scan": ()}
    assert {field.type for own in fields.values() for field in own} <= TYPES.keys()
    rules = (name for name in dg.updaters.__all__ if name != "Updater")
    return {name: sorted(field.name for field in own) for name, own in fields.items()} | {
        name: sorted(setting_names(getattr(dg.updaters, name))) for name in rules
    }


def test_no_name_or_field_changes_without_a_migration():
    migrated = {}
    for name, settings in PROMISED.items():
        node = graph_pb2.NodeDef(op=name, attributes={x: graph_pb2.Attribute() for x in settings})
        reader.migrate(node, 1)
        migrated[node.op] = sorted(node.attributes)
    assert present_settings() == migrated


def test_every_operator_is_saved_or_is_known_not_to_be():
    def leaves_of(kind):
        return [x for child in kind.__subclasses__() for x in (child, *leaves_of(child))]

    ours = {
        kind
        for kind in leaves_of(Op)
        if kind.__module__.startswith(("dragonlite.graph.", "dragonlite.ops."))
        and inspect.isfunction(getattr(kind, "reference", None))
    }
    assert {kind.__name__ for kind in ours - operators.NAMES.keys()} == {"PythonCall", "WithUpdate"}


def test_the_stored_function_trains_on(backend):
    """Convolution, batch normalisation, pooling, dropout, a GRU and Adam, after two steps."""
    step = dg.load_function(FOLDER / "function_1.dlg")
    losses = [step(IMAGES, LABELS) for _ in range(3)]
    assert losses == pytest.approx(LOSSES, rel=1e-4)
    assert (step.updater.iteration, step.workspace.fetch("calls")) == (5, 5)


def test_a_migration_opens_it_after_an_operator_is_renamed(monkeypatch, reference):
    def rename(node):
        node.op = "hyperbolic_tangent" if node.op == "tanh" else node.op

    later = dataclasses.replace(FUNCTION, version=FUNCTION.version + 1)
    monkeypatch.setattr(reader, "FUNCTION", later)
    monkeypatch.setitem(operators.MIGRATIONS, FUNCTION.version, rename)
    monkeypatch.setitem(operators.OPERATORS, "hyperbolic_tangent", operators.OPERATORS["tanh"])
    monkeypatch.delitem(operators.OPERATORS, "tanh")
    step = dg.load_function(FOLDER / "function_1.dlg")
    assert step(IMAGES, LABELS) == pytest.approx(LOSSES[0], rel=1e-4)


def test_the_stored_workspace_is_restored(workspace):
    w, count = dg.Tensor("w", (2, 2)), dg.Tensor("count")
    workspace.restore(FOLDER / "workspace_1.dlw")
    assert (w.get_value().tolist(), count.get_value()) == ([[1, 2], [3, 4.5]], 2**40 + 1)
