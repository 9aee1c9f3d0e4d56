"""Layer types that users add."""

import re
from pathlib import Path

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.caffe.engine import registry
from dragonlite.caffe.formats.prototxt import user_blocks
from dragonlite.proto import caffe_pb2
from tests.support.graphs import assert_close
from tests.support.nets import inputs, layer, make_net, make_solver

X = inputs(x=(2, 3))
DOCS = Path(__file__).resolve().parents[3] / "docs/layers.md"


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_USERS", {})
    monkeypatch.setattr(user_blocks, "_blocks", {})


def test_the_example_in_the_docs(tmp_path, backend, rng):
    section = DOCS.read_text().partition("## Adding a layer type")[2]
    code, text = re.findall(r"```\w*\n(.*?)```", section, re.DOTALL)[:2]
    exec(code, {})
    net = make_net(tmp_path, inputs(x=(2, 3, 4, 4)) + text)
    x = rng.normal(size=(2, 3, 4, 4))
    energy = np.sqrt((x * x).mean((2, 3), keepdims=True) + 0.001)
    assert_close(net.forward(x=x)["y"], 2 * x / energy, 1e-5)
    solver = make_solver(tmp_path, inputs(x=(2, 3, 4, 4)) + text + layer("L2Loss", "y", "loss"))
    solver.step(1)
    gain = solver.net.params["frn"][0].data  # the loss is about 8 * gain ** 2 for each channel
    assert gain == pytest.approx(np.full(3, 2 - 0.05 * 32), abs=0.01)


def spy(name, schema, **options):
    seen = []

    @caffe.register_layer(name, schema, **options)
    def build(ctx, x):
        seen.append(ctx.params)
        return x > 0

    return seen


def test_every_kind_of_field(tmp_path):
    fields = {
        "count": -2,
        "rate": 0.5,
        "on": True,
        "word": "a b",
        "unset": int,
        "axes": [int],
        "mode": ("FAST", "EXACT"),
        "filler": caffe_pb2.FillerParameter,
        "boxes": [{"side": 1.0}],
    }
    seen = spy("Spy", {"spy_param": fields})
    given = "rate: 2 axes: [3, 1] mode: EXACT filler { std: 3 } boxes {} boxes { side: 4 }"
    text = f'layer {{ spy_param {{ {given} }} bottom: "x" top: "y" type: "Spy" }}'
    make_net(tmp_path, X + text + layer("Spy", "y", "z"))
    p, defaults = seen
    assert (p.count, p.rate, p.on, p.word, p.HasField("unset")) == (-2, 2, True, "a b", False)
    assert (list(p.axes), p.mode, p.filler.std) == ([3, 1], p.EXACT, 3)
    assert [box.side for box in p.boxes] == [1, 4]
    assert (defaults.rate, defaults.mode) == (0.5, defaults.FAST)


def test_a_mistake_in_a_registered_block_names_its_line(tmp_path):
    spy("Spy", {"spy_param": {"stride": 2}})
    with pytest.raises(dg.Error, match=r"(?s)prototxt:2: layer 'y'.*did you mean 'stride'"):
        make_net(tmp_path, X + layer("Spy", "x", "y", "spy_param { strde: 1 }"))
    with pytest.raises(dg.Error, match=r"(?s)no block 'spi_param'.*'spy_param'"):
        make_net(tmp_path, X + layer("Spy", "x", "y", "spi_param {}"))
    with pytest.raises(dg.Error, match="no field 'spy_param'"):
        make_net(tmp_path, X + layer("ReLU", "x", "y", "spy_param {}"))


def test_a_built_in_type_and_its_block_are_replaced_only_on_request(tmp_path, reference):
    with pytest.raises(dg.Error, match="replace=True"):
        spy("Upsample", None)
    spy("Upsample", {"upsample_param": {"scale": 1}}, replace=True)
    seen = spy("Upsample", {"upsample_param": {"scale": 1.0}})
    net = make_net(tmp_path, X + layer("Upsample", "x", "y", "upsample_param { scale: 2.5 }"))
    assert seen[0].scale == 2.5
    assert net.forward(x=np.eye(2, 3))["y"].tolist() == np.eye(2, 3).tolist()


def test_a_replacement_keeps_the_traits_of_the_built_in_type():
    spy("Scale", None, replace=True)
    spy("Spy", None)
    assert registry.find_type("Scale").gains_only
    assert not registry.find_type("Spy").gains_only


def test_a_net_spec_writes_a_registered_block(tmp_path):
    seen = spy("Spy", {"spy_param": {"stride": 2}})
    spec = caffe.NetSpec()
    spec.x = caffe.layers.Input(shape={"dim": [1]})
    spec.y = caffe.layers.Spy(spec.x, stride=5)
    spec.z = caffe.layers.Spy(spec.y, spy_param={"stride": 7})
    make_net(tmp_path, str(spec.to_proto()))
    assert [p.stride for p in seen] == [5, 7]


@pytest.mark.parametrize(
    ("schema", "options", "words"),
    [
        ({"stride": 2}, {}, "one block"),
        ({"spy": {}}, {}, "_param"),
        ({"spy_param": {"a b": 1}}, {}, "'a b'"),
        ({"spy_param": {"a": None}}, {}, "cannot be None"),
        ({"spy_param": {"a": ("X",), "b": ("X",)}}, {}, "not valid"),
        (None, {"bottoms": (3, 2)}, "not a count"),
    ],
)
def test_a_bad_registration(schema, options, words):
    with pytest.raises(dg.Error, match=words):
        spy("Spy", schema, **options)
    assert "Spy" not in caffe.layer_type_list()


@pytest.mark.parametrize(
    ("build", "words"),
    [(lambda ctx, x: None, "returned NoneType"), (lambda ctx, x: [x, x], "returned 2")],
)
def test_a_function_must_return_the_tops(build, words, tmp_path):
    caffe.register_layer("Odd")(build)
    with pytest.raises(dg.Error, match=f"layer 'y'.*{words}"):
        make_net(tmp_path, X + layer("Odd", "x", "y"))
