"""What fork layers keep between passes, do in TEST, load from files and do at new sizes."""

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.caffe.formats import weights
from dragonlite.caffe.formats.prototxt import parse_prototxt
from dragonlite.proto import caffe_pb2
from tests.support import fork_formulas as f
from tests.support.graphs import assert_close
from tests.support.nets import feed, inputs, layer, make_net, make_solver, pool

X = inputs(x=(3, 2, 4, 4))
NVIDIA = layer(
    "BatchNorm", "x", "y", "batch_norm_param { moving_average_fraction: 0.75 scale_bias: 1 }"
)


@pytest.mark.parametrize(
    ("text", "places", "shares"),
    [
        (layer("BN", "x", "y", "bn_param { momentum: 0.5 }"), (2, 3), [0.125, 0.25, 0.5]),
        (
            layer("BN", "x", "y", "batch_norm_param { moving_average_fraction: 0.5 }"),
            (0, 1),
            [0.125, 0.25, 0.5],
        ),
        (NVIDIA, (0, 1), [0, 0.75, 0.25]),
    ],
    ids=["PSPNet", "Dragon", "NVIDIA"],
)
def test_moving_averages(text, places, shares, tmp_path, backend, rng):
    net, batches = make_net(tmp_path, X + text), rng.normal(1, 2, (3, 3, 2, 4, 4))
    for x in batches:
        net.forward(x=x)
    mean, variance = (net.params["y"][i].data.ravel() for i in places)
    assert_close(mean, shares @ batches.mean((1, 3, 4)), 1e-5)
    assert_close(variance, shares @ batches.var((1, 3, 4)), 1e-5)

    for blob in (each for i, each in enumerate(net.params["y"]) if i not in places):
        blob.data[...] = 2
    net.save(tmp_path / "net.caffemodel")
    deployed = make_net(tmp_path, X + text, caffe.TEST)
    deployed.copy_from(tmp_path / "net.caffemodel")
    assert_close(deployed.forward(x=x)["y"], f.by_statistics(x, mean, variance, 1e-5) * 2 + 2, 1e-5)


def test_segnets_bn_gives_its_statistics(tmp_path, reference, rng):
    x = rng.normal(size=(3, 2, 4, 4))
    tops = make_net(tmp_path, X + layer("BN", "x", "y m v", "bn_param { bn_mode: LEARN }")).forward(
        x=x
    )
    assert_close(tops["m"], x.mean((0, 2, 3), keepdims=True), 1e-5)
    assert_close(tops["v"], x.var((0, 2, 3), keepdims=True), 1e-5)


def test_frozen_layers_are_not_trained(tmp_path, reference):
    text = (
        X
        + layer("Bias", "x", "before")
        + layer("StopGradient", "before", "cut")
        + layer("Bias", "cut", "after")
        + layer("BN", "after", "bn", "bn_param { frozen: true slope_filler { value: 2 } }")
        + layer("GroupNorm", "bn", "groups", "group_norm_param { group: 1 }")
        + layer("SmoothL1Loss", "groups x", "loss")
    )
    solver = make_solver(tmp_path, text)
    start = {name: [b.data.copy() for b in blobs] for name, blobs in solver.net.params.items()}
    solver.step(2)
    changed = {
        name
        for name, blobs in solver.net.params.items()
        if any((blob.data != old).any() for blob, old in zip(blobs, start[name], strict=True))
    }
    assert changed == {"after"}


@pytest.mark.parametrize(
    ("field", "phase", "values"),
    [
        ("scale_train: false", caffe.TRAIN, [0, 1]),
        ("scale_train: false", caffe.TEST, [0.25]),
        ("sample_weights_test: true", caffe.TEST, [0, 4]),
    ],
)
def test_dropouts_fields(field, phase, values, tmp_path, reference):
    text = X + layer("Dropout", "x", "y", f"dropout_param {{ dropout_ratio: 0.75 {field} }}")
    y = make_net(tmp_path, text, phase).forward(x=np.ones((3, 2, 4, 4)))["y"]
    assert np.unique(y).tolist() == values


def test_drop_block_drops_more_with_each_pass(tmp_path, reference):
    settings = "drop_block_param { block_size: 1 keep_prob: 0.5 decrement: 0.2 }"
    text, x = (
        inputs(x=(4, 4, 16, 16)) + layer("DropBlock", "x", "y", settings),
        np.ones((4, 4, 16, 16)),
    )
    net = make_net(tmp_path, text)
    shares = [np.mean(net.forward(x=x)["y"] == 0) for _ in range(4)]
    assert shares == pytest.approx([0.2, 0.4, 0.5, 0.5], abs=0.03)
    assert net.blobs["y"].data.mean() == pytest.approx(1)
    assert (make_net(tmp_path, text, caffe.TEST).forward(x=x)["y"] == 1).all()


def test_one_compiled_net_serves_every_size(tmp_path, compiled):
    text = (
        X
        + layer("Pooling", "x", "small mask", "pooling_param { kernel_size: 2 stride: 2 }")
        + layer(
            "ConvolutionDepthwise",
            "small",
            "deep",
            "convolution_param { kernel_size: 1 weight_filler { value: 2 } }",
        )
        + layer("Upsample", "deep mask", "back")
        + layer("Interp", "back", "large", "interp_param { zoom_factor: 2 }")
        + layer("CropCenter", "large", "y", "crop_center_param { crop_size: [0, 0, 1, 1] }")
        + pool("x", "cells", "kernel_size: 3 stride: 2 ceil_mode: false")
        + layer("PriorBox", "cells x", "boxes", "prior_box_param { min_size: 2 aspect_ratio: 2 }")
    )
    net, twin = make_net(tmp_path, text, caffe.TEST), make_net(tmp_path, text, caffe.TEST)
    for shape in ((3, 2, 4, 4), (1, 2, 10, 6)):
        for each in (net, twin):
            each.blobs["x"].reshape(*shape)
            feed(each)
        tops = net.forward()
        with dg.device_scope("reference"):
            for name, right in twin.forward().items():
                assert_close(tops[name], right, 1e-5, name)
    assert tops["y"].shape == (1, 2, 17, 9)


def test_a_mask_that_points_outside_the_top_is_an_error(tmp_path, backend):
    net = make_net(tmp_path, inputs(x=(1, 1, 1, 1), m=(1, 1, 1, 1)) + layer("Upsample", "x m", "y"))
    net.blobs["m"].data[...] = 4
    with pytest.raises(dg.Error, match=r"(?s)layer 'y'.*mask index 4.*upsample_h"):
        net.forward()


def test_nvidias_older_files_load(tmp_path, reference):
    """They are in half precision, with the scale and the shift before the statistics."""
    model = caffe_pb2.NetParameter(default_forward_type="FLOAT16")
    stored = model.layer.add(name="y", type="BatchNorm")
    for values in ([4, 5], [6, 7], [0.5, 1.5], [2, 3], [1]):
        raw = np.array(values, "<f2").tobytes()
        shape = {"dim": [1, len(values), 1, 1]}
        stored.blobs.add(shape=shape, raw_data_type="FLOAT16", raw_data=raw)
    (tmp_path / "old.caffemodel").write_bytes(model.SerializeToString())
    net = make_net(tmp_path, "default_forward_math: FLOAT16\n" + X + NVIDIA, caffe.TEST)
    net.copy_from(tmp_path / "old.caffemodel")
    assert [b.data.tolist() for b in net.params["y"]] == [[0.5, 1.5], [2, 3], [1], [4, 5], [6, 7]]


@pytest.mark.parametrize("number", [137, 143, 145, 147, 152, 202, 203, 20010])
@pytest.mark.parametrize("payload", [b"\x00\x07", b"\x02\x02\x0a\xff"], ids=["number", "message"])
def test_any_forks_field_is_skipped_in_a_weights_file(number, payload, tmp_path):
    def varint(value):
        return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + varint(value // 128)

    ours = caffe_pb2.LayerParameter(name="y", blobs=[{"shape": {"dim": [1]}, "data": [3]}])
    encoded = ours.SerializeToString() + varint(number * 8 + payload[0]) + payload[1:]
    (tmp_path / "fork.caffemodel").write_bytes(varint(802) + varint(len(encoded)) + encoded)
    (stored,) = weights.read_caffemodel(tmp_path / "fork.caffemodel")
    assert (stored.name, stored.blobs[0].data.tolist()) == ("y", [3])


def test_a_label_map_is_read():
    text = 'item { name: "none" label: 0 } item { name: "n01" label: 1 display_name: "cat" }'
    labels, _ = parse_prototxt(text, caffe.proto.caffe_pb2.LabelMap)
    assert {item.label: item.display_name for item in labels.item} == {0: "", 1: "cat"}
