"""The forks' layers that run on the host, on cases small enough to work out by hand."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dragonlite.caffe as caffe
from tests.support.nets import inputs, layer, make_net


@pytest.fixture
def run(tmp_path, reference):
    def run(kind, settings, tops="y", phase=caffe.TEST, **given):
        text = inputs(**{name: np.shape(x) for name, x in given.items()})
        net = make_net(tmp_path, text + layer(kind, " ".join(given), tops, settings), phase)
        found = net.forward(**{name: np.array(x, "f4") for name, x in given.items()})
        rows = [np.squeeze(found[name]) for name in tops.split()]
        return rows if rows[1:] else rows[0]

    return run


def close(found, wanted):
    assert_allclose(found, wanted, 1e-5, 1e-5)


PRIORS = [[[0.1, 0.1, 0.3, 0.3, 0.5, 0.5, 0.9, 0.7], [0.5] * 8]]
SSD = "num_classes: 2 code_type: CENTER_SIZE confidence_threshold: 0.3"
SCORES = [[0.2, 0.8, 0.4, 0.6]]


def test_refinedet_moves_twice_and_rules_out(run):
    shift = [[1, 0, 0, 0] * 2]
    found = run(
        "DetectionOutput",
        f"detection_output_param {{ {SSD} }}",
        x=shift,
        s=SCORES,
        p=PRIORS,
        a=[[1, 0.001, 0, 1]],
        b=shift,
    )
    close(found, [0, 1, 0.6, 0.9, 0.5, 1.3, 0.7])


@pytest.mark.parametrize(
    ("polygon", "moves", "outline"),
    [
        ("true", [1, 0, 0, 0, 0, 0, 0, -1], [0.2, 0.1, 0.3, 0.1, 0.3, 0.3, 0.1, 0.2]),
        ("false", [1, 0, 0, -1, 0], [0.3, 0.2, 0.2, 0.1, 0.2]),
    ],
)
def test_textboxes_plus_gives_outlines(run, polygon, moves, outline):
    settings = (
        f"detection_output_param {{ {SSD} keep_top_k: 1 "
        f"use_polygon: {polygon} }} fork: 'textboxes++'"
    )
    found = run("DetectionOutput", settings, x=[([0] * 4 + moves) * 2], s=SCORES, p=PRIORS)
    close(found, [0, 1, 0.8, 0.1, 0.1, 0.3, 0.3, *outline])


def test_the_toolbox_names_cells_and_takes_regions(run):
    found = run(
        "DetectionOutputExtended",
        f"detection_output_param {{ {SSD} }}",
        x=np.zeros((1, 1, 2, 4)),
        s=SCORES,
        p=PRIORS,
    )
    close(found[:, [2, 7, 8, 9]], [[0.8, 0, 0, 0], [0.6, 0, 1, 0]])
    settings = (
        "num_classes: 2 normalized: false input_width: 100 "
        "input_height: 50 variance_encoded_in_target: true"
    )
    found = run(
        "DetectionOutput",
        f"detection_output_param {{ {settings} }}",
        x=[[10, 0, 10, 5]],
        s=[[0, 1]],
        p=[[0, 10, 10, 40, 20]],
    )
    close(found, [0, 1, 1, 0.2, 0.2, 0.5, 0.5])


@pytest.mark.parametrize("form", ["VOC", "COCO"])
def test_result_files(run, tmp_path, form):
    (tmp_path / "map").write_text('item { name: "none" label: 0 } item { name: "7" label: 1 }')
    (tmp_path / "sizes").write_text("0042 100 200\n")
    files = f'output_directory: "{tmp_path}/out" output_name_prefix: "a" output_format: "{form}" '
    files += f'label_map_file: "{tmp_path}/map" name_size_file: "{tmp_path}/sizes"'
    settings = f"detection_output_param {{ {SSD} keep_top_k: 1 save_output_param {{ {files} }} }}"
    run("DetectionOutput", settings, x=np.zeros((1, 8)), s=SCORES, p=PRIORS)
    if form == "VOC":
        assert (tmp_path / "out/a7.txt").read_text() == "0042 0.8 20 10 60 30\n"
    else:
        (found,) = json.loads((tmp_path / "out/a.json").read_text())
        assert (found["image_id"], found["category_id"], found["bbox"]) == (42, 7, [20, 10, 40, 20])


def one_object():
    """A grid of 2x2 with one anchor, whose second cell is sure of an object of the second class."""
    grid = np.zeros((1, 7, 2, 2))
    grid[0, 4], grid[0, 4:, 0, 1] = -20, [20, -20, 20]
    return grid


@pytest.mark.parametrize(
    ("kind", "settings", "row"),
    [
        (
            "YoloDetectionOutput",
            "yolo_detection_output_param { biases: [1, 0.5]",
            [2, 1, 0.5, 0.125, 1, 0.375],
        ),
        (
            "DetectionOutput",
            "detection_output_param { biases: [1, 0.5]",
            [1, 1, 0.75, 0.25, 0.5, 0.25],
        ),
        (
            "Yolov3DetectionOutput",
            (
                "yolov3_detection_output_param { biases: [9, 9, 8, 4] "
                "mask: 1 mask_group_num: 1 anchors_scale: 8"
            ),
            [2, 1, 0.5, 0.125, 1, 0.375],
        ),
    ],
)
def test_yolos_outputs(run, kind, settings, row):
    close(run(kind, f"{settings} num_classes: 2 num_box: 1 }}", x=one_object()), [0, *row])


def test_yolov2s_evaluations(run):
    labels = [[1, 0.75, 0.25, 0.5, 0.25, 0, 0.2, 0.7, 0.1, 0.1]]
    settings = "eval_detection_param { num_class: 2 num_object: 1 biases: [1, 0.5] } fork: 'yolov2'"
    close(run("EvalDetection", settings, x=one_object(), z=labels)[:7], [1, 1, 1, 1, 1, 0, 0])
    settings = "detection_evaluate_param { num_classes: 2 } fork: 'yolov2'"
    found = run("DetectionEvaluate", settings, x=[[[[0, 1, 0.9, 0.75, 0.25, 0.5, 0.25]]]], z=labels)
    close(found, [[-1, 0, 1, -1, -1], [-1, 1, 1, -1, -1], [0, 1, 0.9, 1, 0]])


REGIONS = [[0, 0, 0, 9, 9], [0, 20, 20, 59, 59]]


def test_cascades_proposals(run):
    settings = (
        "box_group_output_param { fg_thr: 0.5 min_size: 4 "
        "box_group_param { field_w: 8 field_h: 8 stride: 8 } }"
    )
    offsets = np.zeros((1, 4, 1, 2))
    offsets[0, 0] = -0.25
    _, found = run("BoxGroupOutput", settings, "a b", x=[[[[0.9, 0.3]], [[0.1, 0.7]]]], z=offsets)
    close(found, [0, 6, 0, 13, 7, 0.7])


def test_cascade_moves_routes_and_mines_regions(run):
    settings = "bbox_reg_param { bbox_mean: [0, 0, 0, 0] bbox_std: [0.1, 0.1, 0.2, 0.2] }"
    found = run("DecodeBBox", settings, x=[[9] * 4 + [1, 0, 0, 0]] * 2, z=REGIONS)
    close(found, [[0, 1, 0, 10, 9], [0, 24, 20, 63, 59]])
    close(run("ScaleRoute", "scale_route_param { low_scale: 16 }", x=REGIONS), REGIONS[1])
    settings = "hard_mining_param { num_roi_per_image: 1 num_image: 1 }"
    close(run("HardMining", settings, x=[[3], [1]], z=REGIONS), REGIONS[0])


def test_cascades_targets(run):
    settings = (
        "proposal_target_param { cls_num: 3 append_gtbox: false "
        "bg_thr_lw: 0 } bbox_reg_param { cls_aware: false }"
    )
    rois, labels, targets, weights, *_ = run(
        "ProposalTarget",
        settings,
        "a b c d e f",
        caffe.TRAIN,
        x=REGIONS,
        z=[[0, 24, 20, 63, 59, 2, 0, 0]],
    )
    close(rois, REGIONS[::-1])
    close(labels, [2, 0])
    close(targets, [[0, 0, 0, 0, 0.1, 0, 0, 0], [0] * 8])
    close(weights, [[0] * 4 + [1] * 4, [0] * 8])


def test_cascades_detections_and_their_score(run):
    settings = "frcnn_output_param { conf_thr: 0.5 } bbox_reg_param { cls_aware: false }"
    found = run(
        "FrcnnOutput",
        settings,
        s=[[0.9, 0.1], [0.2, 0.8]],
        x=np.zeros((2, 8)),
        r=REGIONS,
        z=[[50, 100]],
    )
    close(found, [[0, *[-1] * 6], [0, 20, 20, 59, 50, 1, 0.8]])
    truth = [[0, 20, 20, 59, 59, 1, 0, 0]]
    scored = run(
        "DetectionEvaluate",
        "detection_evaluate_param { num_classes: 2 }",
        x=found,
        t=truth,
        z=[[50, 100]],
    )
    close(scored, [[-1, 1, 1, -1, -1], [0, 1, 0.8, 1, 0]])


def test_ocrs_accuracies(run):
    scores = np.eye(3)[[[1, 2], [0, 2], [2, 0]]]
    close(run("CTCGreedyDecoder", "fork: 'ocr'", x=scores, z=[[1, 2], [2, 1]]), [0.75, 0.5])


def test_ti_rounds_from_the_second_pass(tmp_path, backend):
    text = (
        "quantize: true net_quantization_param { bitwidth_activations: "
        "2 range_expansion_factor: 1 }\n"
    )
    net = make_net(tmp_path, text + inputs(x=(1, 4)) + layer("ReLU", "x", "y"), caffe.TEST)
    x = np.array([[-1, 0.4, 1.6, 3]])
    close(net.forward(x=x)["y"], x.clip(0))
    close(net.forward(x=x)["y"], [[0, 0, 2, 3]])


def test_intels_calibrated_layers_round_their_bottoms(tmp_path, backend):
    block = "quantization_param { bw_layer_in: 8 bw_params: 8 scale_in: 2 }"
    settings = f"inner_product_param {{ num_output: 1 weight_filler {{ value: 1 }} }} {block}"
    net = make_net(
        tmp_path, inputs(x=(1, 4)) + layer("InnerProduct", "x", "y", settings), caffe.TEST
    )
    close(net.forward(x=[[0.1, 0.6, 1.4, 500]])["y"], [[0 + 0.5 + 1.5 + 127.5]])
