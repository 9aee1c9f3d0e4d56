"""Values and sizes at which an operator could overflow, hang or read out of bounds."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.errors import BadIndexError, DTypeError
from dragonlite.graph.primitives.window import Window
from tests.support.graphs import MACHINES, Graph, cpu_backend, leaf, machine_id, normal


@pytest.mark.parametrize("pool", [ops.roi_pool, ops.roi_align])
def test_wild_regions_stay_inside_the_image(pool, backend):
    x, rois = dg.constant(np.ones((2, 3, 5, 6), "float32")), dg.Tensor("rois")
    y = pool(x, rois, 2)
    run = dg.function([rois], [y, dg.grad(y.sum(), x)])
    wild = [-1e30, 1e30, 1e9, np.inf, -np.inf, np.nan]
    pooled, slopes = run([[1, a, b, b, a] for a in wild for b in wild])
    assert ((pooled >= 0) & (pooled <= 1)).all()
    assert np.isfinite(slopes).all()
    for image in (2, -1, np.nan):
        with pytest.raises(BadIndexError, match="image index"):
            run([[image, 0, 0, 3, 3]])


@pytest.mark.parametrize("loss", [ops.sigmoid_focal_loss, ops.softmax_focal_loss])
def test_focal_losses_have_finite_gradients_when_certain(loss, reference):
    logits = dg.constant([[200.0, -200.0], [-200.0, 200.0]])
    targets = [0, 0] if loss is ops.softmax_focal_loss else [[1, 0], [0, 0]]
    y = loss(logits, dg.constant(targets), alpha=None, gamma=0.5, reduction="sum")
    value, slopes = dg.function([], [y, dg.grad(y, logits)])()
    assert value == pytest.approx(400 if loss is ops.softmax_focal_loss else 200)
    assert np.isfinite(slopes).all()


def test_ctc_of_long_sequences_matches_pytorch(backend, rng):
    torch = pytest.importorskip("torch")
    scores = torch.tensor(rng.normal(0, 3, (60, 2, 9)), requires_grad=True)
    labels = rng.integers(1, 9, (2, 20))
    expected = torch.nn.functional.ctc_loss(
        scores.log_softmax(2), torch.tensor(labels), [60, 45], [20, 20], reduction="sum"
    )
    expected.backward()
    x = dg.Tensor("x")
    y = ops.ctc_loss(x, dg.constant(labels), dg.constant([60, 45]), reduction="sum")
    value, slopes = dg.function([x], [y, dg.grad(y, x)])(scores.detach())
    assert value == pytest.approx(expected.item(), 1e-5)
    np.testing.assert_allclose(slopes, scores.grad, atol=1e-4)


def test_ctc_of_too_short_an_input_is_infinite_with_no_gradient(reference):
    x = dg.constant(np.zeros((2, 2, 3), "float32"))
    y = ops.ctc_loss(x, dg.constant([[1, 1], [1, 2]]), reduction="none")
    losses, slopes = dg.function([], [y, dg.grad(y.sum(), x)])()
    assert losses == pytest.approx([np.inf, 2 * np.log(3)])
    assert not slopes[:, 0].any()
    assert np.isfinite(slopes).all()


@pytest.mark.parametrize(
    ("labels", "length", "message"),
    [
        ([1, 0], 4, "label 0 is the blank"),
        ([3, 1], 4, "label 3 is out of range"),
        ([-1, 1], 4, "label -1 is out of range"),
        ([1, 2], 5, "input length 5 is out of range"),
    ],
)
def test_ctc_checks_labels_and_lengths(labels, length, message, reference):
    y = ops.ctc_loss(ops.fill((4, 1, 3)), dg.constant([labels]), dg.constant([length]))
    with pytest.raises(BadIndexError, match=message):
        dg.function([], y)()


@pytest.mark.parametrize("machine", MACHINES, ids=machine_id)
def test_stacks_of_products_at_every_vector_width(machine, rng):
    a, b = leaf(None, None, 21), leaf(None, 70, 21)
    graph = Graph([a, b], [ops.relu(a @ b.transpose((0, 2, 1)))])
    for count, rows in ((3, 67), (1, 1), (0, 4)):
        graph.check(cpu_backend(machine), normal(rng, count, rows, 21), normal(rng, count, 70, 21))


@pytest.mark.parametrize(
    ("kernel", "stride", "pad", "out"),
    [(255, 1000, 0, 1), (40, 3, 30, 2), (9, 1, 8, 12), (3, 2, 1, 2)],
)
def test_a_window_visits_only_the_positions_that_meet_a_pixel(kernel, stride, pad, out):
    window, size = Window((kernel,), (stride,), (pad,), (1,)), (4,)
    is_pixel = np.zeros((1, 1, *window.padded_size(size, (out,))), bool)
    is_pixel[window.interior(size)] = True
    useful = [tap for tap, seen in window.taps((out,)) if is_pixel[seen].any()]
    assert [tap for tap, _ in window.taps((out,), size)] == useful


def test_a_float_to_pad_with_does_not_round_integers(backend):
    x = dg.constant([2**40 + 1, 2**24 + 1], "int64")
    padded = [ops.pad(x, [(1, 0)], value=value) for value in (-1, -1.0, dg.constant(-1.0))]
    for y in dg.function([], padded)():
        assert y.tolist() == [-1, 2**40 + 1, 2**24 + 1]


def test_top_k_takes_a_whole_number():
    with pytest.raises(DTypeError, match="k must be given in whole numbers"):
        ops.top_k(dg.constant([1.0, 2.0, 3.0]), 2.0)
