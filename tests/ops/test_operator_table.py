"""Every operator: its value, its shape, its gradients, and its kernels against the reference."""

# ruff: noqa: E501

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.graph.sizes import symbol
from dragonlite.graph.views import Pad
from dragonlite.ops.array import narrow
from dragonlite.ops.norm import standardize
from tests.support import formulas
from tests.support.graphs import REFERENCE, Graph, assert_close, leaf


class Input(NamedTuple):
    """In `shape`, N stands for the batch size."""

    shape: tuple
    low: float = -2
    high: float = 2
    dtype: str | None = None

    def draw(self, rng, batch, floats):
        shape = [batch if dim is N else dim for dim in self.shape]
        return np.asarray(rng.uniform(self.low, self.high, shape)).astype(self.dtype or floats)


class Case(NamedTuple):
    build: object
    formula: object
    inputs: list
    #: How many times it is differentiated.
    order: int


def case(build, formula, *inputs, order=2):
    """A `formula` of None means that `build` takes NumPy arrays too."""
    return Case(build, formula or build, inputs, order)


def conv(x, w, *bias, **options):
    return case(partial(ops.conv2d, **options), partial(formulas.conv, **options), x, w, *bias)


def pool(kind, x, **options):
    build = partial(getattr(ops, f"{kind}_pool"), **options)
    return case(build, partial(formulas.pool, kind=kind, **options), x)


def real(*shape):
    return Input(shape)


N = object()
X, POSITIVE, CUBE, IMAGES = real(N, 19), Input((N, 19), 0.5, 3), real(N, 5, 7), real(N, 6, 7, 9)
INTS, BYTES = Input((N, 19), -9, 9, "int32"), Input((N, 19), 0, 256, "uint8")

# fmt: off
CASES = {
    "add": case(lambda a, b: a + b, None, X, X),
    "add broadcast": case(lambda a, b: a + b, None, real(N, 1, 7), real(5, 1)),
    "add scalar tensor": case(lambda a, b: a + b, None, X, real()),
    "subtract": case(lambda a, b: 2 - a - b, None, X, real(19)),
    "multiply": case(lambda a, b: 3 * a * b, None, X, real(N, 1)),
    "square": case(lambda a: a * a, None, X),
    "divide": case(lambda a, b: a / b + 1 / b, None, X, POSITIVE),
    "negate": case(lambda a: -a, None, X),
    "compare": case(lambda a, b: (a < b) & (a >= -1) | (b > 1) & (a <= 0), None, X, X, order=0),
    "equal": case(ops.equal, np.equal, INTS, INTS, order=0),
    "not_equal": case(ops.not_equal, np.not_equal, INTS, INTS, order=0),
    "where": case(lambda a, b: ops.where(a > b, a, 2 * b), lambda a, b: np.where(a > b, a, 2 * b), X, X),
    "maximum": case(ops.maximum, np.maximum, X, real(19)),
    "minimum": case(ops.minimum, np.minimum, X, X),
    "sign": case(ops.sign, np.sign, X, order=0),
    "stop_gradient": case(ops.stop_gradient, lambda a: a, X, order=0),
    "exp": case(ops.exp, np.exp, X),
    "log": case(ops.log, np.log, POSITIVE),
    "sqrt": case(ops.sqrt, np.sqrt, POSITIVE),
    "relu": case(ops.relu, lambda a: a * (a > 0), X),
    "leaky relu": case(lambda a: ops.relu(a, 0.25), lambda a: np.maximum(a, a / 4), X),
    "relu with negative slope": case(lambda a: ops.relu(a, -1), np.abs, X),
    "elu": case(lambda a: ops.elu(a, 0.5), lambda a: np.where(a > 0, a, (np.exp(a) - 1) / 2), X),
    "sigmoid": case(ops.sigmoid, lambda a: (1 + np.tanh(a / 2)) / 2, X),
    "tanh": case(ops.tanh, lambda a: np.sinh(a) / np.cosh(a), X),
    "softmax": case(ops.softmax, formulas.softmax, CUBE),
    "softmax last": case(lambda a: ops.softmax(a, -1), lambda a: formulas.softmax(a, -1), X),
    "log_softmax": case(ops.log_softmax, lambda a: np.log(formulas.softmax(a)), X),
    "cross entropy": case(ops.softmax_cross_entropy, formulas.cross_entropy, X, Input((N,), 0, 19, "int64")),
    "cross entropy by pixel": case(partial(ops.softmax_cross_entropy, ignore_label=5), partial(formulas.cross_entropy, ignored=5), CUBE, Input((N, 7), 0, 6, "uint8")),
    "standardize": case(lambda a: standardize(a, (0, 2), 0.01).y, lambda a: formulas.standardize(a, (0, 2), 0.01), CUBE),
    "sum": case(ops.sum, np.sum, CUBE),
    "sum of batch": case(lambda a: a.sum(0), None, CUBE),
    "sum of outer axes": case(lambda a: a.sum((0, -1), keepdims=True), None, CUBE),
    "long sum": case(lambda a: a.sum(1), None, real(N, 2111)),
    "mean": case(lambda a: a.mean((0, 1)), None, CUBE),
    "max": case(lambda a: a.max(1), None, CUBE),
    "max of all": case(ops.max, np.max, X),
    "reshape": case(lambda a: a.reshape((-1, 7, 5)), None, CUBE),
    "transpose": case(lambda a: a.transpose((2, 0, 1)), None, CUBE),
    "reshape transposed": case(lambda a: a.T.reshape((35, -1)), None, CUBE),
    "flatten": case(lambda a: ops.flatten(a, 1, 2), lambda a: a.reshape(-1, 42, 9), IMAGES),
    "broadcast": case(lambda a: a.broadcast_to((3, 5, 7)), lambda a: np.tile(a, (3, 1, 7)), real(5, 1)),
    "slice": case(lambda a: narrow(a, 1, 2, 11), lambda a: a[:, 2:13], X),
    "pad": case(lambda a: Pad((0, 2), (a.shape[0], 24))(a), lambda a: np.pad(a, [(0, 0), (2, 3)]), X),
    "concat": case(lambda *a: ops.concat(a, 1), lambda *a: np.hstack(a), X, real(N, 1), real(N, 16)),
    "concat batches": case(lambda a, b: ops.concat([a, b, a]), lambda a, b: np.vstack([a, b, a]), X, real(2, 19)),
    "matmul": case(lambda a, b: a @ b, None, X, real(19, 33)),
    "matmul transposed": case(lambda a, b: a.T @ b, None, X, real(N, 5)),
    "matmul of stack": case(lambda a, b: a @ b.T, None, CUBE, real(3, 7)),
    "conv": conv(IMAGES, real(5, 6, 3, 3), real(5), pad=1),
    "conv rectangular": conv(IMAGES, real(3, 6, 2, 3), stride=(2, 3), pad=(0, 2), dilation=(2, 1)),
    "conv grouped": conv(IMAGES, real(4, 3, 1, 2), group=2),
    "conv depthwise": conv(IMAGES, real(6, 1, 3, 3), stride=2, pad=1, group=6),
    "max_pool": pool("max", IMAGES, kernel=2, stride=2),
    "max_pool overlapping": pool("max", IMAGES, kernel=(3, 4), stride=(2, 3), pad=1),
    "max_pool floor": pool("max", IMAGES, kernel=2, stride=3, ceil_mode=False),
    "max_pool global": case(lambda a: ops.max_pool(a, None), lambda a: a.max((2, 3), keepdims=True), IMAGES),
    "avg_pool": pool("avg", IMAGES, kernel=2, stride=2),
    "avg_pool padded": pool("avg", IMAGES, kernel=(3, 4), stride=(2, 3), pad=(1, 2)),
    "avg_pool with gaps": pool("avg", IMAGES, kernel=1, stride=4),
    "avg_pool global": case(lambda a: ops.avg_pool(a, None), lambda a: a.mean((2, 3), keepdims=True), IMAGES),
    "truncate": case(lambda a: (a * 9).astype("int32"), None, X, order=0),
    "integer arithmetic": case(lambda a, b: a * b - a + 3, None, INTS, INTS, order=0),
    "integer division": case(lambda a: a / 4, None, INTS, order=0),
    "integer matmul": case(lambda a: a.T @ a, None, INTS, order=0),
    "integer max": case(lambda a: a.max(0), None, INTS, order=0),
    "bytes wrap": case(lambda a, b: a * b + a, None, BYTES, BYTES, order=0),
    "bytes against wide numbers": case(lambda a: (a > -1) & (a < 300), None, BYTES, order=0),
    "sign of bytes": case(ops.sign, np.sign, BYTES, order=0),
    "count": case(lambda a: (a > 0).sum(1), None, X, order=0),
    "any": case(lambda a: (a > 1.9).max(1), None, X, order=0),
    "boolean matmul": case(lambda a: (a > 0) @ (a < 0).T, None, X, order=0),
}
# fmt: on

every_case = pytest.mark.parametrize("name", CASES)


def built(entry, floats, batch):
    inputs = [
        leaf(*(batch if dim is N else dim for dim in x.shape), dtype=x.dtype or floats)
        for x in entry.inputs
    ]
    return inputs, entry.build(*inputs)


def floating(tensors):
    return [x for x in tensors if x.dtype.kind == "f"]


@every_case
def test_value_and_shape(name, rng):
    entry = CASES[name]
    arrays = [x.draw(rng, 3, "float64") for x in entry.inputs]
    inputs, y = built(entry, "float64", 3)
    expected = entry.formula(*arrays)
    assert y.shape == np.shape(expected)
    assert_close(Graph(inputs, [y])(REFERENCE, *arrays)[0], expected, 1e-12)


@pytest.mark.parametrize(
    ("name", "order"), [(name, n + 1) for name, entry in CASES.items() for n in range(entry.order)]
)
def test_gradient_along_a_random_direction(name, order, rng):
    entry, step = CASES[name], 1e-6
    arrays = [x.draw(rng, 3, "float64") for x in entry.inputs]
    inputs, y = built(entry, "float64", 3)
    wrt, results = floating(inputs), [y]
    for _ in range(order):
        cost = sum((ops.tanh(r * 0.1) * rng.standard_normal(r.shape)).sum() for r in results)
        results = dg.grad(cost, wrt)
    slopes = Graph(inputs, results)(REFERENCE, *arrays)

    for x, slope in zip(wrt, slopes, strict=True):
        direction = rng.standard_normal(x.shape)

        def cost_at(distance, x=x, direction=direction):
            pairs = zip(inputs, arrays, strict=True)
            moved = [a + distance * direction if t is x else a for t, a in pairs]
            return Graph(inputs, [cost])(REFERENCE, *moved)[0]

        numeric = (cost_at(step) - cost_at(-step)) / (2 * step)
        assert slope.shape == x.shape
        assert np.sum(slope * direction) == pytest.approx(numeric, rel=1e-5, abs=1e-8)


def check_kernels(backend, entry, floats, order, rng, tolerance):
    inputs, y = built(entry, floats, symbol("batch", 8))
    outputs = latest = [y]
    for _ in range(min(order, entry.order)):
        latest = dg.grad(sum((r * r).sum() for r in latest), floating(inputs))
        outputs = outputs + latest
    graph = Graph(inputs, outputs)
    for batch in (3, 1, 0) if backend.name == "cuda" else (37, 1, 0):
        arrays = [x.draw(rng, batch, floats) for x in entry.inputs]
        graph.check(backend, *arrays, tolerance=tolerance)


@every_case
def test_kernels_match_the_reference(name, compiled, rng):
    check_kernels(compiled, CASES[name], "float32", 1, rng, 5e-5)


@pytest.mark.parametrize(
    "name", ["elu", "tanh", "cross entropy", "matmul", "conv rectangular", "max_pool overlapping"]
)
def test_second_derivatives_in_float64_match_the_reference(name, compiled, rng):
    check_kernels(compiled, CASES[name], "float64", 2, rng, 1e-11)
