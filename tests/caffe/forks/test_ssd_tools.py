"""What SSD's training scripts use: `model_libs` and `convert_annoset`."""

import json

import numpy as np
import pytest
from PIL import Image

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.caffe import model_libs
from dragonlite.caffe.model_libs import L
from dragonlite.cli.convert_annoset import Form, Task, convert_annoset
from tests.support.nets import layer, make_net


def body(name, side, **options):
    spec = caffe.NetSpec()
    spec.data = L.Input(shape={"dim": [1, 3, side, side]})
    return getattr(model_libs, name)(spec, "data", **options)


def built(spec, tmp_path):
    proto = spec.to_proto()
    for each in proto.layer:
        if each.type == "Convolution":  # zeros cost no time
            each.convolution_param.ClearField("weight_filler")
    return make_net(tmp_path, str(proto), caffe.TEST)


def test_ssd300_has_its_8732_priors(tmp_path):
    spec = body(
        "VGGNetBody",
        300,
        fully_conv=True,
        reduced=True,
        dilated=True,
        dropout=False,
        freeze_layers=["conv1_1"],
    )
    for name, pad, stride in ("a", 1, 2), ("b", 1, 2), ("c", 0, 1), ("d", 0, 1):
        model_libs.ConvBNLayer(spec, spec.keys()[-1], name, False, True, 8, 3, pad, stride)
    sizes = [30, 60, 111, 162, 213, 264, 315]
    heads = model_libs.CreateMultiBoxHead(
        spec,
        num_classes=21,
        from_layers=["conv4_3", "fc7", *"abcd"],
        use_batchnorm=False,
        normalizations=[20, *[-1] * 5],
        min_sizes=sizes[:-1],
        max_sizes=sizes[1:],
        aspect_ratios=[2, [2, 3], [2, 3], [2, 3], 2, 2],
        kernel_size=3,
        pad=1,
    )
    assert heads == [spec.mbox_loc, spec.mbox_conf, spec.mbox_priorbox]
    assert [x.lr_mult for x in spec.to_proto().layer[1].param] == [0, 0]
    net = built(spec, tmp_path)
    assert [net.blobs[f"mbox_{x}"].shape[-1] for x in ("loc", "conf", "priorbox")] == [
        8732 * n for n in (4, 21, 4)
    ]
    assert set(net.params["conv4_3_norm"][0].data) == {20}


@pytest.mark.parametrize(
    ("name", "side", "top", "shape", "convolutions"),
    [
        ("ResNet101Body", 224, "res5c", (2048, 7, 7), 104),
        ("ResNet152Body", 224, "res4b35", (1024, 14, 14), 155),
        ("InceptionV3Body", 299, "mixed_10/join", (2048, 8, 8), 94),
        ("ZFNetBody", 224, "pool5", (256, 8, 8), 5),
    ],
)
def test_bodies(name, side, top, shape, convolutions, tmp_path):
    net = built(body(name, side), tmp_path)
    assert net.blobs[top].shape[1:] == shape
    assert [x.type for x in net.layers].count("Convolution") == convolutions


BOX = "<bndbox><xmin>5</xmin><ymin>2</ymin><xmax>15.0</xmax><ymax>8</ymax></bndbox>"
FILES = {
    "xml": f"<annotation><object><name>cat</name>{BOX}"
    "<difficult>1</difficult></object></annotation>",
    "json": json.dumps(
        {"annotation": [{"category_id": "cat", "bbox": [5, 2, 10, 6], "iscrowd": 1}]}
    ),
    "txt": "3 5 2 15 8\n",
}


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (20, 10)).save("a.png")
    (tmp_path / "list").write_text("a.png a\n")
    (tmp_path / "map").write_text('item { name: "cat" label: 3 }')

    def convert(form, text, encoding="utf-8", **options):
        (tmp_path / "a").write_text(text, encoding)
        convert_annoset("", "list", "db", Task.DETECTION, Form(form), "map", **options)

    return convert


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FILES)
def test_annotations_reach_the_net(convert, form, encoding, tmp_path, reference):
    convert(form, FILES[form], encoding, min_dim=15, encoded=True)
    settings = 'data_param { source: "db" backend: LMDB batch_size: 1 }'
    found = make_net(tmp_path, layer("AnnotatedData", "", "x y", settings)).forward()
    assert found["x"].shape == (1, 3, 15, 30)
    np.testing.assert_allclose(found["y"].ravel(), [0, 3, 0, 0.25, 0.2, 0.75, 0.8, form != "txt"])


@pytest.mark.parametrize(
    ("form", "text", "words"),
    [
        ("xml", FILES["xml"].replace("cat", "cats"), "did you mean 'cat'"),
        ("xml", FILES["xml"].replace("xmin", "left"), "no 'bndbox/xmin'"),
        ("xml", FILES["json"], "--label_type"),
        ("json", '{"annotations": []}', "one for each image"),
        ("txt", "3 5 2 15\n", "a:1"),
    ],
)
def test_a_bad_annotation_is_named_and_leaves_no_database(convert, form, text, words, tmp_path):
    with pytest.raises(dg.Error, match=f"(?s)list:1.*{words}"):
        convert(form, text)
    assert not (tmp_path / "db").exists()
