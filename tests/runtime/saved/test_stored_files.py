"""Files of version 1 must open in every later release. Never write the samples again.

`version_1.txt` has each operator and updater of that version, with its settings.
"""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.core.archive import FUNCTION
from dragonlite.graph.op import SAVED_OPERATORS, Op
from dragonlite.graph.primitives.activation import Tanh
from dragonlite.graph.primitives.window import Window
from dragonlite.nn.updater import setting_names
from dragonlite.ops.proposals import AnchorGrid, Proposals
from dragonlite.proto import graph_pb2
from dragonlite.runtime.saved import migrations

FOLDER = Path(__file__).parent
PROMISED = {
    name: settings
    for name, *settings in map(str.split, (FOLDER / "version_1.txt").read_text().splitlines())
}
IMAGES, LABELS = np.sin(np.arange(3 * 2 * 6 * 7)).reshape(3, 2, 6, 7), [2, 0, 1]
#: What the function that was saved went on to give.
LOSSES = [1.077198, 0.924269, 0.834184]


def test_no_name_or_field_changes_without_a_migration():
    kinds = SAVED_OPERATORS | {x.__name__: x for x in (AnchorGrid, Proposals, Window)}
    for name, settings in PROMISED.items():
        node = graph_pb2.NodeDef(op=name, attributes={x: graph_pb2.Attribute() for x in settings})
        migrations.migrate(node, 1)
        if node.op in dg.updaters.__all__:
            assert set(setting_names(getattr(dg.updaters, node.op))) == {
                *node.attributes,
                "arithmetic",
            }
        elif node.op != "scan":  # its fields are in the schema
            fields = dataclasses.fields(kinds[node.op])
            required = {field.name for field in fields if field.default is dataclasses.MISSING}
            assert required <= set(node.attributes) <= {field.name for field in fields}, name


def test_a_process_that_only_loads_knows_every_operator():
    code = (
        "import dragonlite; dragonlite.load_function\n"
        "from dragonlite.graph.op import SAVED_OPERATORS; print(*SAVED_OPERATORS)"
    )
    known = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = [name for name, x in SAVED_OPERATORS.items() if x.__module__.startswith("dragonlite.")]
    assert sorted(known) == sorted(ours)


def test_a_field_that_is_added_with_a_default_leaves_old_files_readable(monkeypatch, reference):
    @dataclasses.dataclass(frozen=True)
    class ScaledTanh(Tanh):
        gain: float = 1

        def reference(self, x):
            gains.append(self.gain)
            return np.tanh(x * self.gain)

    gains = []
    monkeypatch.setitem(SAVED_OPERATORS, "tanh", ScaledTanh)
    step = dg.load_function(FOLDER / "function_1.dlg")
    assert step(IMAGES, LABELS) == pytest.approx(LOSSES[0], rel=1e-4)
    assert set(gains) == {1}


def test_every_operator_is_saved_or_is_known_not_to_be():
    def leaves_of(kind):
        return [x for child in kind.__subclasses__() for x in (child, *leaves_of(child))]

    ours = {
        kind
        for kind in leaves_of(Op)
        if kind.__module__.startswith(("dragonlite.graph.", "dragonlite.ops."))
        and inspect.isfunction(getattr(kind, "reference", None))
    }
    unsaved = {kind.__name__ for kind in ours if kind.saved_name is None}
    bases = {"Contraction", "ConvPass", "MatrixProduct"}
    # The first stands only in a detector that is being exported.
    markers = {"_Marker", "Gate", "WithGradient", "WithUpdate"}  # each is saved as an identity
    assert unsaved - bases - {"Survivors"} == {"PythonCall", *markers}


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
    monkeypatch.setattr(migrations, "FUNCTION", later)
    monkeypatch.setitem(migrations.MIGRATIONS, FUNCTION.version, rename)
    monkeypatch.setitem(SAVED_OPERATORS, "hyperbolic_tangent", SAVED_OPERATORS["tanh"])
    monkeypatch.delitem(SAVED_OPERATORS, "tanh")
    step = dg.load_function(FOLDER / "function_1.dlg")
    assert step(IMAGES, LABELS) == pytest.approx(LOSSES[0], rel=1e-4)


def test_the_stored_workspace_is_restored(workspace):
    w, count = dg.Tensor("w", (2, 2)), dg.Tensor("count")
    workspace.restore(FOLDER / "workspace_1.dlw")
    assert (w.get_value().tolist(), count.get_value()) == ([[1, 2], [3, 4.5]], 2**40 + 1)
