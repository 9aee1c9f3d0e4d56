"""DetectionOutput, the Proposal layers and `ops.proposal`, against loops over single boxes."""

import sys

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.ops.proposals import anchor_sizes
from dragonlite.ops.suppression import best_first, suppress
from tests.support import fork_formulas as f
from tests.support.graphs import assert_close
from tests.support.nets import conv, feed, inputs, layer, make_net, make_solver

pytestmark = pytest.mark.usefixtures("reference")


def run(tmp_path, kind, tops, settings, phase=caffe.TEST, **arrays):
    text = inputs(**{name: x.shape for name, x in arrays.items()})
    net = make_net(tmp_path, text + layer(kind, " ".join(arrays), tops, settings), phase)
    return net.forward(**arrays)


def random_boxes(rng, count):
    corners = rng.uniform(0, 0.8, (count, 2))
    return np.hstack([corners, corners + rng.uniform(0.1, 0.4, (count, 2))]).astype(np.float32)


def test_ranking_is_stable_for_any_sign():
    scores = np.float32([0, -1, 3, -0.0, 3, -np.inf, 1e-30, -2, np.inf, 0])
    assert best_first(scores).tolist() == np.argsort(-scores, kind="stable").tolist()
    assert best_first(scores, 3).tolist() == [8, 2, 4]


def test_suppression_across_several_blocks(rng):
    boxes = random_boxes(rng, 400)
    kept = f.survivors(boxes.tolist(), 0.5)
    assert kept[-1] > 256
    assert suppress(boxes.T, 0.5).tolist() == kept
    assert suppress(boxes.T, 0.5, 90).tolist() == kept[:90]


def decoded(prior, move, coding):
    size = prior[2:] - prior[:2]
    if coding == "CENTER_SIZE":
        return f.shifted(*(prior[:2] + prior[2:]) / 2, *size, move)
    return (prior + move * (1 if coding == "CORNER" else np.tile(size, 2))).tolist()


SSD = {
    "code_type": "CENTER_SIZE",
    "share_location": True,
    "variance_encoded_in_target": False,
    "background_label_id": 0,
    "confidence_threshold": 0.3,
    "keep_top_k": 20,
    "clip": False,
}
NMS = {"nms_threshold": 0.4, "top_k": 25, "eta": 1}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"keep_top_k": -1, "top_k": -1, "code_type": "CORNER", "clip": True},
        {"keep_top_k": 12, "nms_threshold": 0.0, "top_k": 40},  # the first guess falls short
        {"share_location": False, "code_type": "CORNER_SIZE", "background_label_id": -1},
        {"variance_encoded_in_target": True, "background_label_id": 2, "top_k": 4},
        {"nms_threshold": 0.8, "eta": 0.9, "keep_top_k": 45},
    ],
)
def test_detection_output(changes, tmp_path, rng):
    s, count, classes = SSD | NMS | changes, 60, 3
    priors = np.stack([random_boxes(rng, count), np.tile(np.float32([1, 1, 2, 2]) / 4, (count, 1))])
    moves = rng.normal(0, 0.2, (2, count, 1 if s["share_location"] else classes, 4))
    scores = rng.integers(0, 64, (2, count, classes)) / 64  # with ties

    expected = []
    for image in range(2):
        found = []
        for label in sorted(set(range(classes)) - {s["background_label_id"]}):
            chances = scores[image, :, label]
            order = [i for i in np.argsort(-chances, kind="stable") if chances[i] > 0.3]
            order = order[: s["top_k"]] if s["top_k"] >= 0 else order
            own = moves[image, :, label % moves.shape[2]]
            own = own if s["variance_encoded_in_target"] else own * priors[1]
            boxes = [decoded(priors[0, i], own[i], s["code_type"]) for i in order]
            boxes = np.clip(boxes, 0, 1) if s["clip"] else boxes
            for i in f.survivors(boxes, s["nms_threshold"], eta=s["eta"]):
                found.append((-chances[order[i]], order[i], label, *boxes[i]))
        best = sorted(found)[: s["keep_top_k"]] if s["keep_top_k"] >= 0 else sorted(found)
        expected += [(image, row[2], -row[0], *row[3:]) for row in sorted(best, key=lambda r: r[2])]

    outer, inner = (" ".join(f"{key}: {s[key]}" for key in keys) for keys in (SSD, NMS))
    settings = f"detection_output_param {{ num_classes: 3 {outer} nms_param {{ {inner} }} }}"
    arrays = {"loc": moves.reshape(2, -1), "conf": scores.reshape(2, -1)}
    y = run(tmp_path, "DetectionOutput", "y", settings, **arrays, priors=priors.reshape(1, 2, -1))
    assert_close(y["y"], np.array([[expected]]), 1e-5)


def detect_nothing(tmp_path, more="", scores=6):
    arrays = {"loc": np.ones((2, 12)), "conf": np.zeros((2, scores)), "priors": np.ones((1, 2, 12))}
    settings = f"detection_output_param {{ num_classes: 2 confidence_threshold: 0 {more} }}"
    return run(tmp_path, "DetectionOutput", "y", settings, **arrays)["y"]


def test_no_detection_gives_a_row_of_minus_ones_for_each_image(tmp_path):
    assert detect_nothing(tmp_path).tolist() == [[[[0, *[-1] * 6], [1, *[-1] * 6]]]]


def test_result_files_are_not_skipped_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="net.prototxt:2: layer 'y'.*save_output_param has no"):
        detect_nothing(tmp_path, 'save_output_param { output_directory: "results" }')


def test_scores_must_fit_the_priors(tmp_path):
    with pytest.raises(dg.Error, match=r"(?s)layer 'y'.*\(2, 9\).*2 for each of 3.*num_classes"):
        detect_nothing(tmp_path, scores=9)


def test_anchors_are_faster_rcnns():
    assert anchor_sizes(16, (0.5, 1, 2), (8, 32)) == (
        *((184, 96), (736, 384)),
        *((128, 128), (512, 512)),
        *((88, 176), (352, 704)),
    )
    assert anchor_sizes(32, [0.5], [1]) == ((45, 22),)
    assert anchor_sizes(32, [0.5], [1], halves_up=True) == ((45, 23),)


def grid(sizes, rows, columns, stride, base):
    return [
        (j * stride + base / 2, i * stride + base / 2, *size)
        for size in sizes
        for i, j in np.ndindex(rows, columns)
    ]


def proposed(anchors, scores, moves, facts, before, after, dragon=False):
    """Rows of a box and its score, for one image."""
    last = [facts[1] - 1, facts[0] - 1] * 2
    ranked = []
    for i in np.argsort(-scores)[: before if dragon else None]:
        box = np.clip(f.shifted(*anchors[i], moves[i]), 0, last).tolist()
        large = min(box[2] - box[0], box[3] - box[1]) + 1 >= 16 * facts[2]
        if large or dragon:
            ranked.append([*box, scores[i] * large])
    ranked = sorted(ranked, key=lambda row: -row[4])[:before]
    return np.array([ranked[i] for i in f.survivors(ranked, 0.7, margin=1)[:after]])


@pytest.fixture
def rpn(rng):
    """Inputs with four anchors for each of 3x5 cells, and the proposals that they should give."""
    arrays = {
        "scores": rng.random((2, 8, 3, 5), np.float32),
        "moves": rng.normal(0, 0.5, (2, 16, 3, 5)).astype(np.float32),
        "im_info": np.float32([[48, 80, 1], [40, 70, 1.5]]),
    }
    anchors = grid([(16, 16), (32, 32), (11, 22), (22, 44)], 3, 5, 16, 16)

    def expected(*counts, dragon=False):
        rows = []
        for image, (scores, moves, facts) in enumerate(zip(*arrays.values(), strict=True)):
            moves = moves.reshape(4, 4, 15).transpose(0, 2, 1).reshape(-1, 4)
            found = proposed(anchors, scores[4:].ravel(), moves, facts, *counts, dragon)
            rows.append(np.insert(found, 0, image, axis=1))
        return np.concatenate(rows)

    return arrays, expected


ANCHORS = "ratio: [1, 2] scale: [1, 2]"
RPN_LAYER = (
    "python_param { module: 'rpn.proposal_layer' layer: 'ProposalLayer' param_str: "
    "\"'feat_stride': 16 \\n'scales': !!python/tuple [1, 2]\\nratios: [1, 2]\" }"
)


@pytest.mark.parametrize(
    ("kind", "settings", "counts"),
    [
        ("Proposal", f"proposal_param {{ {ANCHORS} pre_nms_topn: 8 post_nms_topn: 7 }}", (8, 7)),
        ("Python", RPN_LAYER, (6000, 300)),
    ],
)
def test_faster_rcnns_proposals(kind, settings, counts, rpn, tmp_path):
    arrays, expected = rpn
    tops = run(tmp_path, kind, "rois chances", settings, **arrays)
    assert_close(np.hstack([tops["rois"], tops["chances"]]), expected(*counts), 1e-5)


def test_dragons_proposals_in_a_net_and_in_a_script(rpn, tmp_path):
    arrays, expected = rpn
    right = expected(30, 25, dragon=True)[:, :5]
    settings = f"proposal_param {{ stride: 16 {ANCHORS} pre_nms_top_n: 30 post_nms_top_n: 25 }}"
    assert_close(run(tmp_path, "Proposal", "rois", settings, **arrays)["rois"], right, 1e-5)

    tensors = [dg.Tensor(name).Variable() for name in arrays]
    rois = dg.ops.proposal(*tensors, 16, (1, 2), (1, 2), 30, 25)
    assert_close(dg.function(tensors, rois * 2)(*arrays.values()), right * 2, 1e-5)


def test_a_pyramids_regions_go_to_their_levels(tmp_path, rng):
    anchors = grid([(32, 32)], 4, 4, 16, 16) + grid([(64, 64)], 2, 2, 32, 32)
    arrays = {
        "fine": np.zeros((1, 1, 4, 4)),
        "coarse": np.zeros((1, 1, 2, 2)),
        "scores": rng.random((1, 20)),
        "moves": rng.normal(0, 0.1, (1, 4, 20)),
        "im_info": np.array([[64, 64, 1]]),
    }
    settings = (
        "proposal_param { stride: [16, 32] ratio: 1 scale: [2, 2] "
        "min_level: 3 max_level: 5 canonical_scale: 40 }"
    )
    tops = run(tmp_path, "Proposal", "low middle high", settings, **arrays)
    rows = proposed(anchors, arrays["scores"][0], arrays["moves"][0].T, (64, 64, 1), 20, 20, True)
    small = (rows[:, 2:4] - rows[:, :2] + 1).prod(1) < 40**2
    assert_close(tops["low"][:, 1:], rows[small, :4], 1e-5)
    assert_close(tops["middle"][:, 1:], rows[~small, :4], 1e-5)
    assert tops["high"].tolist() == [[0, 0, 0, 1, 1]]


@pytest.fixture
def rpn_module(tmp_path, monkeypatch):
    (tmp_path / "rpn").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "rpn/proposal_layer.py"
    for name in ("rpn", "rpn.proposal_layer"):
        sys.modules.pop(name, None)


def test_the_users_own_proposal_layer_comes_first(rpn, rpn_module, tmp_path, monkeypatch):
    rpn_module.write_text(
        "import caffe\nclass ProposalLayer(caffe.Layer):\n"
        "    def reshape(self, bottom, top): top[0].reshape(7)\n"
    )
    assert run(tmp_path, "Python", "y", RPN_LAYER, **rpn[0])["y"].shape == (7,)
    monkeypatch.setenv("DRAGONLITE_PYTHON_LAYERS", "0")
    assert run(tmp_path, "Python", "y", RPN_LAYER, **rpn[0])["y"].shape[1] == 5


def test_a_proposal_layer_in_python_2_is_replaced_with_a_warning(rpn, rpn_module, tmp_path):
    rpn_module.write_text("print 'anchors'\n")
    with pytest.warns(UserWarning, match="cannot be imported.*built-in"):
        assert run(tmp_path, "Python", "y", RPN_LAYER, **rpn[0])["y"].shape[1] == 5


def test_the_built_in_layer_refuses_a_setting_that_it_lacks(rpn, tmp_path):
    with pytest.raises(dg.Error, match=r"(?s)layer 'y'.*angles: \[1, 2\].*PYTHONPATH"):
        run(tmp_path, "Python", "y", RPN_LAYER.replace("ratios", "angles"), **rpn[0])


def test_a_detector_is_fine_tuned_through_its_regions(tmp_path):
    text = (
        inputs(data=(1, 2, 3, 5), im_info=(1, 3))
        + conv("data", "features", 2, 1)
        + conv("features", "scores", 8, 1)
        + conv("features", "moves", 16, 1)
        + layer("Python", "scores moves im_info", "rois", RPN_LAYER)
        + layer("ROIPooling", "features rois", "y", "roi_pooling_param { pooled_h: 2 pooled_w: 2 }")
        + layer("L2Loss", "y", "loss")
    )
    solver = make_solver(tmp_path, text.replace("pooled_w: 2", "pooled_w: 2 spatial_scale: 0.0625"))
    feed(solver.net)
    solver.net.blobs["im_info"].data[...] = 48, 80, 1
    before = float(solver.net.forward()["loss"])
    solver.step(5)
    assert float(solver.net.forward()["loss"]) < before / 2
    solver.net.backward()
    assert solver.net.blobs["features"].diff.any()
    assert not solver.net.blobs["moves"].diff.any()
