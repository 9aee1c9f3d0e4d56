"""The GPU's skeletons and gathered launches compute what the reference does.

DRAGONLITE_TEST_SEEDS multiplies the number of random cases.
"""

import os

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.backends.cuda import skeletons
from dragonlite.backends.cuda.bundle import BLOCK_THREADS
from dragonlite.backends.cuda.kernels import trace_kernels
from dragonlite.backends.cuda.printer import KERNEL_NAME, print_kernel
from dragonlite.core.sizes import symbol
from dragonlite.graph.scopes import Device
from dragonlite.ops.norm import standardize
from dragonlite.runtime.devices import backend_for
from tests.support.graphs import Graph, leaf, normal, plan_of
from tests.support.random_graphs import RandomGraph

pytestmark = pytest.mark.gpu

MORE = int(os.environ.get("DRAGONLITE_TEST_SEEDS", "1"))
# Around the sizes of a vector, a warp and a block.
LENGTHS = [1, 2, 3, 4, 5, 8, 12, 31, 32, 36, 64, 130, 256, 1028, 2051]
MOST_ELEMENTS = 20_000


def seeds(count):
    return pytest.mark.parametrize("seed", range(count * MORE))


@pytest.fixture
def gpu(monkeypatch):
    """With vectors wherever they are possible, so that small tensors test them."""
    monkeypatch.setattr(skeletons, "LEAST_FOR_VECTORS", 0)
    return backend_for(Device("gpu"))


class Case:
    """An input of random shape, some of it symbolic, seen through a random view."""

    def __init__(self, seed, dtype="float32"):
        self.rng = rng = np.random.default_rng(seed)
        shape = [MOST_ELEMENTS + 1]
        while np.prod(shape) > MOST_ELEMENTS:
            shape = [int(n) for n in rng.choice(LENGTHS, rng.integers(1, 4))]
        skipped = int(rng.choice([0, 0, 1, 4]))
        shape[-1] += skipped
        self._shape, self._dtype = shape, dtype
        self._varies = [rng.random() < 0.3 for _ in shape]
        dims = [symbol("n", n) if v else n for n, v in self._axes()]
        self.input = dg.Tensor.leaf(tuple(dims), np.dtype(dtype))
        order = rng.permutation(len(shape)) if rng.random() < 0.3 else range(len(shape))
        self.x = ops.transpose(self.input[..., skipped:], [int(axis) for axis in order])
        self.axes = tuple(sorted({int(axis) for axis in rng.integers(len(shape), size=2)}))

    def _axes(self):
        return zip(self._shape, self._varies, strict=True)

    def check(self, backend, outputs, tolerance=2e-5):
        """At the sizes that the kernels were shaped for, and at others."""
        graph = Graph([self.input], outputs)
        others = [int(self.rng.integers(5, n + 9)) if v else n for n, v in self._axes()]
        for shape in {tuple(self._shape), tuple(others)}:
            values = self.rng.uniform(0 if self._dtype == "uint8" else -4, 4, shape)
            graph.check(backend, values.astype(self._dtype), tolerance=tolerance)


@seeds(10)
def test_maps_and_folds(gpu, seed):
    case = Case(seed, ["float32", "float32", "int32", "float64", "uint8"][seed % 5])
    x, axes = case.x, case.axes
    case.check(gpu, [x + x, x > 1, (x * x).sum(axes), x.max(axes), (x > 2).max(axes[0]), x.sum()])


@seeds(6)
def test_chains_of_folds(gpu, seed):
    case = Case(1000 + seed)
    x, axes = case.x, case.axes
    centred = x - x.mean(axes, keepdims=True)
    scaled = centred / ops.sqrt((centred * centred).mean(axes, keepdims=True) + 1)
    logs = ops.log_softmax(x, axes[0])
    case.check(gpu, [scaled, logs, dg.grad((logs * scaled).sum(), x)], tolerance=2e-4)


@seeds(4)
def test_random_graphs_in_vectors(gpu, seed):
    sizes = [(4, 8), (5, 9), (0, 3), (8, 1)]
    graph = RandomGraph(seed, 12, sizes[0]) if seed % 2 else RandomGraph(seed, 12)
    graph.check(gpu, np.random.default_rng(seed), sizes[:1] if seed % 2 else sizes)


@pytest.mark.parametrize(
    ("shape", "axis"), [((40_003,), 0), ((3, 20_000), 1), ((5001, 8), 0), ((2500, 13), 0)]
)
def test_long_sums_in_shares(gpu, rng, shape, axis):
    x = leaf(*shape)
    Graph([x], [x.sum(axis), x.max(axis)]).check(gpu, normal(rng, *shape))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("channels", [5, 40])
def test_the_last_block_of_a_long_sum_finishes_a_batch_norm(gpu, rng, channels, channels_last):
    shape = (None, 14, 14, channels) if channels_last else (None, channels, 14, 14)
    given = leaf(*shape)
    x = ops.transpose(given, (0, 3, 1, 2)) if channels_last else given
    y, mean, variance = standardize(x, (0, 2, 3), 1e-5)
    graph = Graph([given], [mean, variance, dg.grad(ops.relu(y) * ops.sin(x), given)])
    for batch in (18, 18, 1, 0):  # the second finds the counters as the first has left them
        with np.errstate(all="ignore"):
            graph.check(gpu, normal(rng, batch, *shape[1:]), tolerance=1e-4)


def test_a_row_may_not_read_another_rows_result(gpu, rng):
    x = leaf(96, 96)
    sums = x.sum(1, keepdims=True)
    Graph([x], [x - sums.T, (x * sums).sum(0)]).check(gpu, normal(rng, 96, 96))


def test_views_that_start_between_vectors(gpu, rng):
    x, y = leaf(6, 64), leaf(None, 66)
    views = [x[:, 1:-3], x[:, 2:-2], x[:, 4:], y[:, :64], y[1]]
    outputs = [view * 2 for view in views] + [view.sum(-1) for view in views]
    Graph([x, y], outputs).check(gpu, normal(rng, 6, 64), normal(rng, 3, 66))


def test_windows_and_padding_in_vectors(gpu, rng):
    x = leaf(None, 8, 7, 8)
    y = ops.max_pool(ops.pad(x, [(0, 0), (0, 0), (1, 0), (1, 3)]), 3, stride=2)
    Graph([x], [y, dg.grad((y * y).sum(), x)]).check(gpu, normal(rng, 2, 8, 7, 8))


def test_more_updates_than_one_launch_has_arguments_for(gpu, rng):
    lengths = [0, 1, 255, 1024, 1025, *rng.integers(1, 40, 195)]
    weights = [leaf(None) for _ in lengths]
    updates = {w: w * 0.5 + 1 for w in weights}
    arrays = [normal(rng, n) for n in lengths]
    Graph(weights, [], updates).check(gpu, *arrays)


def test_an_update_waits_for_those_that_read_the_old_value(gpu, rng):
    a, b, c = leaf(700), leaf(700), leaf(3, 700)
    graph = Graph([a, b, c], [c * a], {a: b + 1, b: b * 2})
    graph.check(gpu, normal(rng, 700), normal(rng, 700), normal(rng, 3, 700))


def test_a_sum_may_overwrite_what_its_terms_were_made_from(gpu, rng):
    x, shift = leaf(96, 96), leaf(96, 1)
    y = x - shift.T
    graph = Graph([x, shift], [y], {shift: y.sum(1, keepdims=True)})
    graph.check(gpu, normal(rng, 96, 96), normal(rng, 96, 1))


@pytest.mark.parametrize("width", [70_001, 70_004])
def test_indices_beyond_32_bits(gpu, rng, width):
    """Runs only the last block of a map that is too large to allocate."""
    import cupy

    height = 300_000
    column, row = leaf(height, 1), leaf(1, width)
    plan = plan_of([column, row], [column * row], gpu)
    (kernel,) = trace_kernels(plan, *plan.groups)
    skipped_tasks = (kernel.tasks - 1) // BLOCK_THREADS * BLOCK_THREADS
    skipped = skipped_tasks * (height * width // kernel.tasks)
    assert skipped_tasks > 2**32
    arrays = [normal(rng, height), normal(rng, width), np.zeros(height * width - skipped, "f")]
    on_gpu = [cupy.asarray(array) for array in arrays]
    buffers = [x.buffer for x in kernel.arguments]
    source = print_kernel(kernel).replace(
        "for (long long task = ",
        f"p{buffers.index(2)} -= {skipped}LL; for (long long task = {skipped_tasks}LL + ",
    )
    arguments = (np.int64(kernel.tasks), *(on_gpu[buffer] for buffer in buffers))
    cupy.RawModule(code=source).get_function(KERNEL_NAME)((1,), (BLOCK_THREADS,), arguments)
    expected = arrays[0][-1] * arrays[1][-arrays[2].size :]
    np.testing.assert_array_equal(on_gpu[2].get(), expected)
