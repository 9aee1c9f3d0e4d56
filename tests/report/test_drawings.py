import io
import itertools
import random
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image

import dragonlite as dg
import dragonlite.caffe as caffe
import dragonlite.caffe.draw
from dragonlite.proto import caffe_pb2
from dragonlite.report import raster
from dragonlite.report.diagram import COLOURS, TIMES, Box, Diagram, Flow
from dragonlite.report.layout import Cell, _crossings, arrange
from dragonlite.report.scene import scene_of

NET = """name: "Small"
layer { name: "train" type: "Input" top: "x" input_param { shape { dim: [4, 3, 8, 8] } }
        include { phase: TRAIN } }
layer { name: "test" type: "Input" top: "x" input_param { shape { dim: [1, 3, 8, 8] } }
        include { phase: TEST } }
layer { name: "conv" type: "Convolution" bottom: "x" top: "conv" param { lr_mult: 2 }
        convolution_param { num_output: 5 kernel_size: 3 weight_filler { type: "xavier" } } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "drop" type: "Dropout" bottom: "conv" top: "drop" }
layer { name: "sum" type: "Eltwise" bottom: "conv" bottom: "drop" top: "sum" }
"""
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pydot")
HOSTILE = '<script>&amp;"\\N\x1b[2J\n];'


def message(text=NET):
    return text_format.Merge(text, caffe_pb2.NetParameter())


def texts(svg):
    return [x.text.replace(TIMES, "x") for x in ElementTree.fromstring(svg).iterfind("{*}text")]


def edges(graph):
    titles = {
        node.get_name(): node.get_label().strip('"').split("\\n")[0]
        for node in graph.get_nodes()
        if node.get_name()[1:].isdigit()
    }
    pairs = ((edge.get_source(), edge.get_destination()) for edge in graph.get_edges())
    return {(titles[a], titles[b]) for a, b in pairs if b in titles}


def test_layers_in_place_are_folded_in_and_edges_have_shapes():
    words = texts(caffe.draw.draw_net(message(), "TB", "svg", caffe.TRAIN, display_lrm=True))
    start = words.index("conv")
    expected = ["conv", "Convolution 3x3", "lr_mult 2", "+ relu (ReLU)", "4x5x6x6"]
    assert words[start : start + 5] == expected
    assert "x: 4x3x8x8" in words
    assert "test" not in words


def test_with_no_phase_both_inputs_feed_the_net():
    wanted = {("train", "conv"), ("test", "conv"), ("conv", "drop"), ("conv", "sum")}
    assert edges(caffe.draw.get_pydot_graph(message(), "LR")) == wanted | {("drop", "sum")}


def test_a_change_in_place_after_a_read_gets_its_own_box():
    net = message(NET + 'layer { name: "late" type: "TanH" bottom: "drop" top: "drop" }')
    assert ("drop", "late") in edges(caffe.draw.get_pydot_graph(net, "LR", label_edges=False))


@pytest.mark.parametrize(
    "layer", ['type: "Unheard"', 'type: "Python" python_param { module: "boom" layer: "L" }']
)
def test_a_layer_that_cannot_be_built_is_drawn_and_not_run(layer, tmp_path, monkeypatch):
    (tmp_path / "boom.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    net = message(NET + f'layer {{ name: "odd" bottom: "sum" top: "y" {layer} }}')
    words = texts(caffe.draw.draw_net(net, "TB", "svg", caffe.TEST))
    assert (words[-3], words[-1]) == ("odd", "y")


def test_a_net_shows_itself_at_its_present_size_and_draws_no_random_number(tmp_path):
    path = tmp_path / "net.prototxt"
    path.write_text(NET)
    net = caffe.Net(path, caffe.TRAIN)
    net.blobs["x"].reshape(2, 3, 9, 9)

    def seeded(between):
        caffe.set_random_seed(1)
        between()
        other = caffe.Net(path, caffe.TRAIN)
        return other.params["conv"][0].data.copy()

    np.testing.assert_array_equal(seeded(net._repr_svg_), seeded(list))
    words = texts(net._repr_svg_())
    assert "2x5x7x7" in words
    assert "Split" not in words


@pytest.mark.parametrize("system_font", [True, False])
def test_a_png_has_the_boxes(system_font, monkeypatch):
    raster._font.cache_clear()
    if not system_font:
        monkeypatch.setattr(raster, "_system_font", lambda: None)
    picture = Image.open(io.BytesIO(caffe.draw.draw_net(message(), "LR")))
    raster._font.cache_clear()
    colours = {"#{:02x}{:02x}{:02x}".format(*rgb) for _, rgb in picture.getcolors(1 << 24)}
    assert {COLOURS[role][0] for role in ("data", "convolution", "join")} <= colours
    assert picture.width > picture.height


def test_names_stay_text():
    net = message()
    net.name = net.layer[2].name = HOSTILE
    svg = caffe.draw.draw_net(net, "TB", "svg")
    assert texts(svg).count('<script>&amp;"\\N\\x1b[2J\\n];') == 2
    tags = {x.tag.partition("}")[2] for x in ElementTree.fromstring(svg).iter()}
    assert tags == {"svg", "rect", "path", "text"}
    assert rb'"<script>&amp;amp;\"\\N\\x1b[2J\\n];"' in caffe.draw.draw_net(net, "TB", "dot")
    assert len(edges(caffe.draw.get_pydot_graph(net, "TB"))) == 5


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((message(), "net.bmp"), "format 'bmp'"),
        ((message(), "net.svg", "UP"), "direction 'UP'"),
        (("net.prototxt", "net.svg"), "a str cannot be drawn"),
        ((message(), "absent/net.svg"), "does not exist"),
    ],
)
def test_mistakes(arguments, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dg.Error, match=complaint):
        caffe.draw.draw_net_to_file(*arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("direction", ["TB", "LR", "BT", "RL"])
def test_in_random_graphs_nothing_overlaps_and_no_wire_passes_through_a_box(direction):
    for seed in range(5):
        draw = random.Random(seed)
        boxes = [Box(["m" * draw.randint(1, 20)] * draw.randint(1, 3)) for _ in range(16)]
        flows = [
            Flow(box, "8" * draw.randint(0, 9), draw.sample(boxes[i + 1 :], draw.randint(0, 2)))
            for i, box in enumerate(boxes[:-2])
        ]
        scene = scene_of(Diagram("", boxes, flows), direction, lambda text, size: 7 * len(text))
        low = np.array([p[:2] for p in scene.panels])
        high = low + [p[2:4] for p in scene.panels]
        assert len(low) == len(boxes)
        assert (low > 0).all()
        assert (high < (scene.width, scene.height)).all()
        for a, b in itertools.combinations(range(len(low)), 2):
            assert (high[a] < low[b]).any() or (high[b] < low[a]).any()
        points = (raster._BEZIER @ np.array(scene.wires)).reshape(-1, 1, 2)
        assert not ((points > low + 0.01) & (points < high - 0.01)).all(2).any()


def test_a_needless_crossing_is_undone():
    (a, b), (c, d) = ([Cell(row, 10), Cell(row, 10)] for row in (0, 1))
    for upper, lower in ((a, c), (a, d), (b, c)):
        upper.link(lower)
    assert _crossings([[a, b], [c, d]]) == 1
    assert _crossings(arrange([a, b, c, d], 5)) == 0


def test_a_scripted_function_draws(tmp_path):
    x = dg.Tensor("x", (None, 6)).Variable()
    w = dg.Tensor("w", (6, 2)).Constant(1)
    y = dg.ops.relu(x @ w + 1)
    function = dg.function(x, y)
    function.draw(tmp_path / "f.svg")
    assert (tmp_path / "f.svg").read_text(encoding="utf-8") == function._repr_svg_()
    line = f"test_drawings.py:{y.origin.line}"
    expected = ["x", "?x6", "MatMul + Add + Relu", line, "w  6x2", "?x2", "output 0"]
    assert texts(function._repr_svg_()) == expected
    function(np.ones((7, 6)))
    expected = [word.replace("?", "7") for word in expected]
    assert texts(function._repr_svg_()) == expected


def test_a_function_of_unknown_shape_says_so(tmp_path):
    x = dg.Tensor("x").Variable()
    function = dg.function(x, x + 1)
    assert function._repr_svg_() is None
    with pytest.raises(dg.Error, match="call it once first"):
        function.draw(tmp_path / "f.svg")


def test_a_net_alone_loads_no_drawing_code():
    code = "import sys, dragonlite.caffe as c; c.Net; sys.exit('dragonlite.report' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
