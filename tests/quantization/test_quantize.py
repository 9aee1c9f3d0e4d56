"""`quantize` on nets and functions, and the file that stands in for the weights."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite import ops
from dragonlite.cli import main
from dragonlite.core.quantization import Grid
from dragonlite.errors import FormatError
from dragonlite.quantization.grids import Distribution
from tests.support.deploy import CLASSIFIER, DETECTOR, outputs, saved
from tests.support.graphs import normal
from tests.support.narrow import relative_error
from tests.support.native import Example, needs_cc
from tests.support.nets import conv, dense, inputs, layer, make_net, pool
from tests.support.python_layers import python

pytestmark = pytest.mark.filterwarnings("ignore:no kernels")

RESIDUAL = (
    inputs(data=(2, 3, 8, 8))
    + conv("data", "a", 16, 3, "pad: 1")
    + layer("ReLU", "a", "a")
    + conv("a", "b", 16, 3, "pad: 1 group: 16")
    + layer("Eltwise", "a b", "sum")
    + layer("ReLU", "sum", "sum")
    + pool("sum", "mean", "pool: AVE kernel_size: 2 stride: 2")
    + dense("mean", "hidden", 64, "transpose: true")
    + dense("hidden", "y", 10)
)


def batches(rng, count=8):
    return [{"data": normal(rng, 2, 3, 8, 8)} for _ in range(count)]


def y_of(net, x):
    return outputs(net, data=x)["y"]


@pytest.fixture
def x(rng):
    return normal(rng, 6, 3, 8, 8) * np.float32(0.8)


@pytest.fixture
def quantized(tmp_path, rng, monkeypatch):
    """A net, and in the working directory net.prototxt, net.caffemodel and net.int8."""
    monkeypatch.chdir(tmp_path)
    net = saved(tmp_path, RESIDUAL)[0]
    dg.quantize(net, batches(rng))
    net.save("net.int8")
    return net


def test_the_report_tells_the_error_that_a_net_then_has(tmp_path, rng):
    net, given = saved(tmp_path, RESIDUAL)[0], batches(rng, 4)
    net.params["y"][1].data[...] = 0
    x = np.concatenate([batch["data"] for batch in given])
    exact = y_of(net, x)
    report = dg.quantize(net, iter(given))
    assert_array_equal(net.blobs["data"].data, x)
    assert [(x.name, x.int8) for x in report.layers] == [
        (name, True) for name in ("a", "b", "sum", "mean", "hidden", "y")
    ]
    assert 0.002 < report.error < 0.05
    assert relative_error(y_of(net, x), exact) == pytest.approx(report.error, rel=0.1)
    assert "6 of 6 layers" in str(report)


def test_a_layer_that_hurts_stays_in_float(tmp_path, rng, x):
    """One channel of `hidden` is huge and unused, so its grid has no steps left for the rest."""
    net = saved(tmp_path, RESIDUAL)[0]
    net.params["hidden"][1].data[0], net.params["y"][0].data[:, 0] = 500, 0
    exact = y_of(net, x)
    report = dg.quantize(net, batches(rng), keep_float=["a"])
    assert [x.name for x in report.layers if not x.int8] == ["a", "y"]
    assert relative_error(y_of(net, x), exact) < 0.03
    dg.quantize(net, batches(rng), tolerance=100)
    assert relative_error(y_of(net, x), exact) > 0.3


def test_rare_outliers_saturate(rng):
    values, distribution = np.append(rng.exponential(size=4_000_000), 30), Distribution()
    distribution.extend(values)
    distribution.count(values)
    scale, zero = distribution.grid()
    assert zero == 0 and 8 < 255 * scale < 20
    assert Distribution().grid() == Grid(1, 0)


def test_every_reader_of_the_file_gives_the_same_bits(quantized, x):
    expected = y_of(quantized, x)
    loaded = caffe.Net("net.prototxt", "net.int8", caffe.TEST)
    assert_array_equal(y_of(loaded, x), expected)
    assert_array_equal(y_of(loaded.replica(), x), expected)
    for source in ("net.int8", Path("net.int8").read_bytes()):
        other = dg.dnn.readNetFromCaffe("net.prototxt", source)
        other.setInput(x)
        assert_array_equal(other.forward(), expected)
    assert dg.dnn.readNet("net.prototxt", "net.int8").getLayerNames() == other.getLayerNames()
    data = dg.Tensor(shape=x.shape)
    assert_array_equal(dg.function(data, loaded(data))(x), expected)
    loaded.save("again.int8")
    assert Path("again.int8").read_bytes() == Path("net.int8").read_bytes()
    assert Path("net.int8").stat().st_size < 0.3 * Path("net.caffemodel").stat().st_size


@needs_cc
def test_a_c_program_gives_the_same_bits(quantized, tmp_path, x):
    example = Example(tmp_path / "out", "net.prototxt", "net.int8")
    assert_array_equal(example(x), y_of(quantized, x).ravel())


def test_onnx_runtime_runs_the_export(quantized, x):
    onnxruntime = pytest.importorskip("onnxruntime")
    dg.onnx.export(quantized, "net.onnx")
    options = onnxruntime.SessionOptions()  # its own int8 kernels saturate on some processors
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (found,) = onnxruntime.InferenceSession("net.onnx", options).run(None, {"data": x})
    assert relative_error(found, y_of(quantized, x)) < 0.005


def test_new_weights_take_effect(quantized, x):
    before = y_of(quantized, x) - quantized.params["y"][1].data
    quantized.params["y"][0].data[...] *= -2
    assert relative_error(y_of(quantized, x) - quantized.params["y"][1].data, -2 * before) < 1e-5
    with pytest.warns(UserWarning, match="runs in float again"):
        quantized.copy_from("net.caffemodel")
    exact = y_of(caffe.Net("net.prototxt", "net.caffemodel", caffe.TEST), x)
    assert_array_equal(y_of(quantized, x), exact)


def test_the_name_of_a_file_says_what_is_saved(quantized):
    with pytest.warns(UserWarning, match="no calibration"):
        quantized.save("float.caffemodel")
    with pytest.raises(dg.Error, match="quantize it first"):
        caffe.Net("net.prototxt", "float.caffemodel", caffe.TEST).save("float.int8")


def test_blobs_can_be_looked_at_and_gradients_pass(tmp_path, rng, x):
    nets = [make_net(tmp_path, "force_backward: true\n" + RESIDUAL, caffe.TEST) for _ in range(2)]
    nets[1].share_with(nets[0])
    dg.quantize(nets[1], batches(rng))
    for net in nets:
        net.backward(y=np.ones_like(y_of(net, x)))
    for name in ("a", "b", "sum", "hidden"):
        assert relative_error(*(net.blobs[name].data for net in nets)) < 0.03
    assert relative_error(*(net.blobs["data"].diff for net in nets)) < 0.2


@pytest.mark.usefixtures("python_layers")
def test_layers_in_python_keep_their_place(tmp_path, rng, x):
    middle = python("Square", "a", "squares") + conv("squares", "y", 4, 1)
    net = make_net(
        tmp_path, inputs(data=(2, 3, 8, 8)) + conv("data", "a", 8, 3) + middle, caffe.TEST
    )
    exact = y_of(net, x)
    assert [x.name for x in dg.quantize(net, batches(rng)).layers if x.int8] == ["a", "y"]
    assert 0 < relative_error(y_of(net, x), exact) < 0.05


def test_a_detector_on_pictures_of_several_sizes(tmp_path, rng):
    net = saved(tmp_path, DETECTOR)[0]
    report = dg.quantize(net, [normal(rng, 1, 3, size, 9) for size in (8, 20, 31)])
    assert [x.name for x in report.layers] == ["conv", "loc", "conf"]
    assert report.error < 0.03


@pytest.mark.parametrize("shape", [None, (None, 3, 8, 8)])
def test_a_function(shape, tmp_path, rng, x):
    data, w, v = dg.Tensor("data", shape), dg.Tensor("w", (9, 3, 3, 3)), dg.Tensor("v", (324, 5))
    w.set_value(normal(rng, *w.shape))
    v.set_value(normal(rng, *v.shape))
    call = dg.function(data, ops.relu(ops.conv2d(data, w)).reshape((-1, 324)) @ v)
    exact = call(x)
    for given in (batches(rng), [(batch["data"],) for batch in batches(rng)]):
        assert [x.type for x in dg.quantize(call, given).layers] == ["Conv", "MatMul"]
    found = call(x)
    assert 0.002 < relative_error(found, exact) < 0.03
    call.save(tmp_path / "int8.dlg")
    assert_array_equal(dg.load_function(tmp_path / "int8.dlg")(x), found)
    v.set_value(-v.get_value())
    assert_array_equal(call(x), -found)


GOOD = np.ones((2, 3, 8, 8), np.float32)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([], {}, "no batch"),
        ({"data": GOOD}, {}, "cannot be one dict"),
        (GOOD, {}, "cannot be one ndarray"),
        (list(GOOD), {}, "whole batches"),
        ([{"date": GOOD}], {}, r"keys \['date'\]"),
        ([GOOD[:, :2]], {}, "layer 'a'"),
        ([GOOD * np.nan], {}, "NaN"),
        ([GOOD], {"keep_float": ["hiden"]}, "did you mean 'hidden'"),
        ([GOOD], {"tolerance": -1}, "tolerance is -1"),
    ],
)
def test_bad_arguments_change_nothing(tmp_path, given, options, message):
    net = make_net(tmp_path, RESIDUAL, caffe.TEST)
    before = y_of(net, GOOD)
    with pytest.raises(dg.Error, match=message):
        dg.quantize(net, given, **options)
    assert_array_equal(y_of(net, GOOD), before)


def test_what_cannot_be_quantized(tmp_path):
    x, w = dg.Tensor("x", (2, 2)), dg.Tensor("w", (2, 2)).Normal()
    for model, message in [
        (make_net(tmp_path, RESIDUAL, caffe.TRAIN), "TRAIN phase"),
        (dg.function(x, x @ w, updates={w: w + 1}), "changes variables"),
        (dg.function(x, ops.dropout(x @ w, 0.5)), "random numbers"),
        (dg.function(x, x @ x), "no convolution or product with weights"),
        (dg.dnn.Net(), "cannot be quantized"),
    ]:
        with pytest.raises(dg.Error, match=message):
            dg.quantize(model, [np.ones((2, 2))])


def test_damaged_and_later_files_are_refused(quantized):
    good = Path("net.int8").read_bytes()
    for content, message in [(good[:-9], "damaged"), (good[:16] + b"\2" + good[17:], "version 2")]:
        Path("bad.int8").write_bytes(content)
        with pytest.raises(FormatError, match=message):
            quantized.copy_from("bad.int8")


def test_a_file_of_version_1_gives_what_it_gave(backend):
    """Never write the sample again."""
    folder = Path(__file__).parent
    net = caffe.Net(folder / "version_1.prototxt", folder / "version_1.int8", caffe.TEST)
    found = y_of(net, np.sin(np.arange(192, dtype=np.float32)).reshape(1, 3, 8, 8))
    np.testing.assert_allclose(found[0, :4], [-4.7315645, -2.3055315, 5.2764058, 2.9811463], 1e-5)


def test_the_commands(tmp_path, rng, monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["dragonlite", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        written = capsys.readouterr()
        assert ending.value.code == 0, written.err
        return written.out + written.err

    monkeypatch.chdir(tmp_path)
    saved(tmp_path, CLASSIFIER)
    for name in "ab":
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(f"{name}.png")
    flags = "--mean 104,117,123 --scale 1/64"
    table = run(f"quantize net.prototxt net.caffemodel a.png b.png {flags} -o q --keep-float ip")
    assert "1 of 2 layers" in table
    exact, rounded = (
        np.array(run(f"predict net.prototxt {name} a.png {flags}").split()[1::3], float)
        for name in ("net.caffemodel", "q")
    )
    assert 0 < np.abs(exact - rounded).max() < 0.02
    if importlib.util.find_spec("onnxruntime"):
        assert "ONNX Runtime gives" in run("export net.prototxt q net.onnx")
    assert "Fused forward pass" in run("time --model net.prototxt --weights q --iterations 1")
