"""Which precision a graph gets, and what "exact" promises."""

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite import ops
from dragonlite.compiler.plan import make_plans
from dragonlite.compiler.task import Task
from dragonlite.errors import ArgumentError
from dragonlite.graph.op import Contraction
from dragonlite.graph.primitives.scan import Scan
from dragonlite.graph.walk import ancestors, leaves
from tests.support.graphs import MACHINES, REFERENCE, Graph, cpu_backend, leaf, normal

SHAPE, FILTERS = (4, 32, 20, 20), (32, 32, 3, 3)
NET = f"""
layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ dim: {list(SHAPE)} }} }} }}
layer {{ name: "y" type: "Convolution" bottom: "x" top: "y"
        convolution_param {{ num_output: 32 kernel_size: 3 weight_filler {{ type: "msra" }} }} }}
"""


def is_exact(run):
    """Whether one NaN reaches only its own 3x3 windows. In Winograd's tiles it goes further."""
    images = np.ones(SHAPE, "f4")
    images[0, 0, 9, 9] = np.nan
    return np.isnan(run(images)).any(1).sum() == 9


def convolved(x):
    return ops.conv2d(x, dg.constant(np.ones(FILTERS, "f4")))


@pytest.mark.parametrize("shape", [None, SHAPE])
def test_an_operator_has_the_precision_of_its_scope_or_else_of_its_function(shape):
    x = dg.Tensor(shape=shape)
    unscoped = convolved(x)
    default = dg.function(x, unscoped)
    with dg.precision_scope("float32"):
        loose = convolved(x)
    with dg.precision_scope("exact"):
        strict, made_inside = convolved(x), dg.function(x, unscoped)
        assert not is_exact(dg.function(x, loose))
        assert not is_exact(default)  # the scope of a call does not count
    assert is_exact(dg.function(x, strict))
    assert is_exact(made_inside)


@pytest.mark.parametrize("reader", ["caffe", "dnn"])
def test_a_net_has_the_precision_of_the_scope_it_was_made_in(reader, tmp_path):
    path, weights = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
    path.write_text(NET)
    caffe.Net(path, caffe.TEST).save(weights)

    def made():
        if reader == "caffe":
            net = caffe.Net(path, caffe.TEST)
            return lambda x: net.forward(x=x)["y"]
        net = dg.dnn.readNetFromCaffe(path, weights)
        return lambda x: net.setInput(x) or net.forward()

    default = made()
    with dg.precision_scope("exact"):
        strict = made()
        assert not is_exact(default)
    assert is_exact(strict)


def test_the_environment_is_the_outermost_scope(monkeypatch):
    x = dg.Tensor(shape=SHAPE)
    y = convolved(x)
    monkeypatch.setenv("DRAGONLITE_PRECISION", "exact")
    assert is_exact(dg.function(x, y))
    with dg.precision_scope("float32"):
        assert not is_exact(dg.function(x, y))
    monkeypatch.setenv("DRAGONLITE_PRECISION", "best")
    with pytest.raises(ArgumentError, match="DRAGONLITE_PRECISION is 'best'"):
        dg.function(x, y)


def test_a_saved_function_keeps_its_precision(tmp_path):
    x = dg.Tensor(shape=SHAPE)
    y = convolved(x)
    dg.function(x, y).save(tmp_path / "open.dlg")
    with dg.precision_scope("exact"):
        dg.function(x, y).save(tmp_path / "exact.dlg")
        assert is_exact(dg.load_function(tmp_path / "open.dlg"))
    assert is_exact(dg.load_function(tmp_path / "exact.dlg"))
    assert not is_exact(dg.load_function(tmp_path / "open.dlg"))


@pytest.mark.parametrize(("name", "message"), [("int8", "quantize"), (None, "unknown")])
def test_other_precisions_are_refused(name, message):
    with pytest.raises(ArgumentError, match=message):
        dg.precision_scope(name)


def contractions(nodes):
    for node in nodes:
        if isinstance(node.op, Scan):
            yield from contractions(node.op.body)
        elif isinstance(node.op, Contraction):
            yield node.op


def test_gradients_and_rewrites_keep_the_precision():
    x = leaf(2, 3, 4, 5)
    with dg.precision_scope("exact"):
        images = ops.conv_transpose(ops.conv2d(x, leaf(4, 3, 2, 2)), leaf(4, 3, 2, 2))
        y = (dg.nn.RNN(5, 5)((images @ leaf(2, 3, 5, 5))[0])[0][0] @ leaf(5, 2)).T
    with dg.precision_scope("tf32"):
        first = dg.grad((y * y).sum(), leaves([y]))
        outputs = [y, *first, dg.grad((first[0] ** 2).sum(), x)]
        untuned = type(
            "Target", (), {"lowerings": (), "restructured": list, "gathered": lambda plan: plan}
        )
        (plan,) = make_plans(Task(leaves(outputs), outputs), untuned)
    planned = [node for group in plan.groups for node in group.nodes]
    assert {op.precision for op in contractions(ancestors(outputs) + planned)} == {"exact"}


def test_a_function_gives_its_precision_to_the_body_of_a_loop(reference, rng):
    x, steps = dg.Tensor(shape=(3, 2, 4)), normal(rng, 3, 2, 4)
    y = dg.nn.GRU(4, 4)(x)[0]
    outputs = [y, dg.grad(y.sum(), x)]
    with dg.precision_scope("exact"):
        strict = dg.function(x, outputs)
    np.testing.assert_array_equal(strict(steps), dg.function(x, outputs)(steps))
    (scan,) = {node.op for node in ancestors([y]) if isinstance(node.op, Scan)}
    assert {op.precision for op in contractions(scan.with_precision("exact").body)} == {"exact"}


@pytest.mark.parametrize(
    ("machine", "operator", "filters", "options"),
    [
        (MACHINES[0], ops.conv2d, (33, 35, 3, 3), {"pad": 1}),
        (MACHINES[2], ops.conv2d, (5, 3, 3, 2), {"stride": 2, "dilation": (1, 2)}),
        (MACHINES[3], ops.conv_transpose, (5, 3, 4, 4), {"stride": 2, "pad": 1}),
        (MACHINES[2], ops.conv_transpose, (9, 1, 2, 2), {"stride": 3, "group": 9}),
    ],
)
def test_nan_goes_only_where_the_formula_takes_it(machine, operator, filters, options, rng):
    channels = filters[1] if operator is ops.conv2d else filters[0]
    x, w = leaf(6, channels, 17, 17), leaf(*filters)
    with dg.precision_scope("exact"):
        y = operator(x, w, **options)
    dy = leaf(*y.shape)
    graph = Graph([x, w, dy], [y, *dg.grad(y * dy, [x, w])])
    arrays = [normal(rng, *tensor.shape) for tensor in (x, w, dy)]
    arrays[0][0, 1, 4, 6], arrays[2][1, 2, 3, 3] = np.nan, np.inf
    pairs = zip(graph(cpu_backend(machine), *arrays), graph(REFERENCE, *arrays), strict=True)
    for actual, expected in pairs:
        assert 0 < np.isfinite(expected).mean() < 1
        np.testing.assert_allclose(actual, expected, atol=1e-3)
