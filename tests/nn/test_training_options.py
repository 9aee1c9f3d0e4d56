"""Schedules, accumulation, averages, several updaters, and errors that find a NaN's cause."""

import linecache

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops, schedules
from dragonlite.nn.updaters import SGD, Adam
from tests.support.graphs import assert_close, normal


def fitting(updater):
    x, w = dg.Tensor("x", (None, 3)), dg.shared([1.0, 2.0, 3.0])
    loss = ((x * w - 1) ** 2).mean()
    return w, dg.function(x, loss, updater=updater.minimize(loss, w))


def test_schedules():
    warm = schedules.WarmUp(2, schedules.Cosine(2, floor=0.2))
    assert [warm(step) for step in range(6)] == pytest.approx([0.5, 1, 1, 0.6, 0.2, 0.2])
    assert [schedules.Steps(2, 0.5)(step) for step in range(5)] == [1, 1, 0.5, 0.5, 0.25]
    assert [schedules.Steps([1, 3], 0.5)(step) for step in range(4)] == [1, 0.5, 0.5, 0.25]


def test_accumulating_is_training_on_larger_batches(backend, rng):
    options = {"schedule": schedules.Steps(1, 0.5), "clip_gradient": 1, "weight_decay": 0.1}
    w, step = fitting(Adam(0.1, **options))
    other, small_step = fitting(Adam(0.1, accumulate=2, **options))
    for batch in normal(rng, 3, 8, 3):
        step(batch), small_step(batch[:4]), small_step(batch[4:])
        assert_close(other.get_value(), w.get_value(), 1e-5)


@pytest.mark.parametrize(("average", "shares"), [("mean", [1, 1, 1]), (0.5, [1, 1, 2])])
def test_averaged_weights(average, shares, backend, rng):
    w, step = fitting(sgd := SGD(0.1, average=average))
    seen = [(step(batch), w.get_value())[1] for batch in normal(rng, 3, 4, 3)]
    with sgd.averaged():
        assert_close(w.get_value(), np.average(seen, 0, shares), 1e-6)
        with pytest.raises(dg.Error, match="leave the averaged"):
            step(np.ones((1, 3)))
    assert (w.get_value() == seen[-1]).all()


def test_several_updaters_read_the_same_old_weights(backend):
    a, b = dg.shared(2.0), dg.shared(3.0)
    rules = [SGD(0.5, 0).minimize(a * b, a), SGD(1, 0).minimize(-a * b, b)]
    step = dg.function(outputs={"product": a * b}, updater=rules)
    assert (step(), a.get_value(), b.get_value()) == ({"product": 6}, 0.5, 5)
    assert [rule.iteration for rule in step.updater] == [1, 1]


def test_keywords_and_dicts_survive_saving(tmp_path, reference):
    a, b = dg.Tensor(shape=()), dg.Tensor(shape=())
    call = dg.function({"left": a, "right": b}, {"less": a - b, "same": a})
    call.save(tmp_path / "saved")
    for each in call, dg.load_function(tmp_path / "saved"):
        assert each(right=1, left=5) == each(5, right=1) == {"less": 4, "same": 5}
        with pytest.raises(TypeError, match=r"takes \(left, right\)"):
            each(5, left=1)


def test_a_batcher_iterates_over_several_inputs():
    batcher = dg.train.Batcher((np.arange(5), -np.arange(5)), np.arange(5) * 2, 2, shuffle=True)
    for _ in range(2):
        a, b, y = np.hstack([(*x, y) for x, y in batcher])
        assert (sorted(a), list(-b), list(y // 2)) == (list(range(5)), list(a), list(a))


@pytest.mark.parametrize(
    ("value", "told"),
    [(-1, "log first made a NaN"), (np.nan, "'x' holds a NaN"), (1, "first made an infinity")],
)
def test_a_nan_names_its_first_operator_and_line(value, told, backend):
    x, w = dg.Tensor("x"), dg.shared(1.0)
    culprit = ops.sqrt(ops.log(x * w))
    masked = ops.where(x > 5, ops.sqrt(x - 5), 0)  # its NaN goes nowhere
    loss = (ops.stop_gradient(masked) + culprit * 2).sum()
    if backend.name == "cuda" and value == 1:
        pytest.skip("a GPU that has run ahead does not tell which gradient failed")
    step = dg.function(x, loss, updater=SGD().minimize(loss, w))
    with pytest.raises(dg.Error, match=told) as caught:
        step([value])
    line = linecache.getline(caught.value.origin.file, caught.value.origin.line)
    assert ("step(" if np.isnan(value) else "culprit = ") in line
    assert w.get_value() == 1
