"""Operators that follow the phase, or keep something from one call to the next."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops


def test_batch_norm_gathers_statistics_in_train_and_uses_them_in_test(backend, rng):
    x = dg.Tensor("x")
    mean, variance = dg.Tensor("m", (3,)).Constant(0), dg.Tensor("v", (3,)).Constant(1)
    y = ops.batch_norm(x, mean, variance, momentum=0.8, eps=0)
    train = dg.function([x], y)
    with dg.phase_scope("TEST"):
        test = dg.function([x], y)

    m, v = np.zeros(3), np.ones(3)
    for size in (5, 2):
        batch = rng.normal(2, 3, (size, 3, 4)).astype("float32")
        np.testing.assert_allclose(train(batch).std((0, 2)), 1, 1e-5)
        m, v = 0.8 * m + 0.2 * batch.mean((0, 2)), 0.8 * v + 0.2 * batch.var((0, 2), ddof=1)
    train(batch[:0])
    np.testing.assert_allclose(test(batch), (batch - m[:, None]) / np.sqrt(v[:, None]), atol=1e-5)
    np.testing.assert_allclose([mean.get_value(), variance.get_value()], [m, v], 1e-5)


def test_running_sums_are_kept_between_calls(backend):
    x = dg.Tensor("x")
    total, average = dg.Tensor("t", (1,)).Constant(0), dg.Tensor("a", (1,)).Constant(0)
    run = dg.function([x], [ops.accumulate(total, x), ops.moving_average(average, x, 0.5)])
    assert np.ravel([run([4]), run([8])]).tolist() == [4, 2, 12, 5]
    assert (total.get_value(), average.get_value()) == (12, 5)


@pytest.mark.parametrize(
    "build",
    [
        ops.random_uniform,
        ops.truncated_normal,
        ops.multinomial,
        ops.drop_path,
        lambda x: ops.drop_block(x, 0.3, 2),
    ],
)
def test_each_call_draws_afresh_and_the_seed_repeats_them(build, reference):
    x, ones = dg.Tensor("x"), np.ones((40, 2, 5))
    run = dg.function([x], build(x))
    dg.set_random_seed(1)
    first, second = run(ones), run(ones)
    dg.set_random_seed(1)
    assert not np.array_equal(first, second)
    assert np.array_equal(first, run(ones))


@pytest.mark.parametrize("drop", [ops.dropout, ops.drop_path, ops.drop_block])
def test_nothing_is_dropped_in_test(drop, reference):
    x, ones = dg.Tensor("x"), np.ones((20, 2, 9, 9))
    y = drop(x, 0.5)
    assert (dg.function([x], y)(ones) == 0).any()
    with dg.phase_scope("TEST"):
        assert (dg.function([x], y)(ones) == 1).all()


def test_drop_block_drops_whole_squares(reference):
    dropped = dg.function([], ops.drop_block(ops.fill((8, 2, 9, 11), 1), 0.3, 3))() == 0
    whole = np.lib.stride_tricks.sliding_window_view(dropped, (3, 3), (2, 3)).all((4, 5))
    covered = np.zeros_like(dropped)
    for n, c, i, j in np.argwhere(whole):
        covered[n, c, i : i + 3, j : j + 3] = True
    assert dropped.any()
    assert np.array_equal(covered, dropped)
