"""A step that touches only the rows that were read gives what a whole step gives."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dragonlite as dg
from dragonlite import ops
from dragonlite.core.storage import Storage
from dragonlite.errors import BadIndexError, NonFiniteError
from tests.support.interrupts import interrupted
from tests.support.nets import inputs, layer, make_solver

ROWS, WIDTH = 1 << 15, 8
START = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
BATCHES = [[5, 9, 5, ROWS - 1], [0, 9, 77, 5], [9, 9, 9, 9]]


@pytest.fixture
def row_writes(monkeypatch):
    """The number of rows in each partial write."""
    counts, write = [], Storage.write_rows

    def counted(self, indices, values):
        counts.append(len(indices))
        write(self, indices, values)

    monkeypatch.setattr(Storage, "write_rows", counted)
    return counts


def trainer(updater):
    table, indices = dg.Tensor(shape=START.shape), dg.Tensor(shape=(None,), dtype="int64")
    table.set_value(START)
    loss = (ops.take(table, indices) ** 2).sum() + ops.take(table, indices[:1]).sum()
    updater.append((table, dg.grad(loss, table)))
    return table, dg.function([indices], loss, updater=updater)


@pytest.mark.parametrize(
    ("make", "sparse"),
    [
        (lambda: dg.updaters.SGD(0.1, momentum=0), True),
        (lambda: dg.updaters.SGD(0.1, momentum=0, clip_gradient=0.5), True),
        (lambda: dg.updaters.AdaGrad(0.1), True),
        (lambda: dg.updaters.SGD(0.1, momentum=0, weight_decay=0.1), False),
        (lambda: dg.updaters.SGD(0.1, momentum=0.9), False),
        (lambda: dg.updaters.Adam(0.1), False),
    ],
)
def test_a_function_agrees_with_the_reference(make, sparse, row_writes):
    def trained(device):
        with dg.device_scope(device):
            table, step = trainer(updater := make())
            for batch in BATCHES:
                step(batch)
        return [table.get_value(), *(x.read() for x in updater.history(table))]

    found = trained("cpu")
    assert bool(row_writes) == sparse
    assert max(row_writes, default=0) <= 4
    for actual, expected in zip(found, trained("reference"), strict=True):
        assert_allclose(actual, expected, 1e-5, 1e-6)


def test_a_failed_step_changes_nothing():
    table, step = trainer(dg.updaters.AdaGrad(0.1))
    with pytest.raises(BadIndexError):
        step([1, ROWS])
    assert_array_equal(table.get_value(), START)
    table.set_value(spoilt := np.where(np.arange(ROWS)[:, None] == 2, np.inf, START))
    with pytest.raises(NonFiniteError):
        step([1, 2])
    assert_array_equal(table.get_value(), spoilt)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_step_is_whole_or_absent():
    updaters = [dg.updaters.AdaGrad(0.1) for _ in range(2)]
    (table, step), (twin, twin_step) = map(trainer, updaters)
    step(BATCHES[0]), twin_step(BATCHES[0])
    for line in itertools.count(0, 5):
        stopped = interrupted(lambda: step(BATCHES[0]), line)
        if updaters[0].iteration > updaters[1].iteration:
            twin_step(BATCHES[0])
        assert_array_equal(table.get_value()[:10], twin.get_value()[:10], f"at line {line}")
        if not stopped:
            break
    assert_array_equal(updaters[0].history(table)[0].read(), updaters[1].history(twin)[0].read())


def test_an_embed_layer_leaves_its_diff_and_snapshots_as_caffe_does(tmp_path, row_writes):
    settings = f"embed_param {{ input_dim: {ROWS} num_output: {WIDTH} bias_term: false }}"
    text = inputs(label=(4,), target=(4, WIDTH)) + layer("Embed", "label", "rows", settings)
    text += layer("EuclideanLoss", "rows target", "loss")
    solver = make_solver(
        tmp_path,
        text,
        f'base_lr: 0.5 lr_policy: "fixed" snapshot_prefix: "{tmp_path.as_posix()}/s"',
    )
    net, expected = solver.net, np.zeros_like(START)
    target = net.blobs["target"].data.copy()
    for batch in BATCHES:
        net.blobs["label"].data[...] = batch
        solver.step(1)
        change = np.zeros_like(START)
        np.add.at(change, batch, 0.5 * (expected[batch] - target) / 4)
        expected -= change
    assert row_writes
    solver.snapshot()
    assert_allclose(net.params["rows"][0].diff, change, atol=1e-6)
    solver.step(1)
    solver.restore(str(tmp_path / "s_iter_3.solverstate"))
    assert_allclose(net.params["rows"][0].data, expected, atol=1e-6)
