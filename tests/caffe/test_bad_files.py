"""Each kind of wrong file, and each way of saving a text, in every reader."""

import codecs
import shutil
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.caffe.data.image_list import read_image_list
from dragonlite.caffe.formats.weights import write_blob_file
from dragonlite.errors import BadIndexError, FormatError, ShapeError
from tests.support import runs
from tests.support.nets import LENET, SGD, dense, inputs, layer, make_net, make_solver, weights

pytestmark = pytest.mark.usefixtures("reference")


def batches(kind, old="", new=""):
    text = layer(kind, "", "data label", runs.SOURCES[kind].replace(old, new))
    Path("source.prototxt").write_text(text)
    net = caffe.Net("source.prototxt", caffe.TRAIN)
    return [net.forward()["data"].copy() for _ in range(6)]  # a whole pass


def trained(state=None):
    solver = caffe.get_solver("solver.prototxt")
    if state:
        solver.restore(state)
    solver.step(1)
    return weights(solver.net)


def loaded(path):
    return weights(caffe.Net("net.prototxt", caffe.TEST, weights=path))


TEXTS = {
    "net.prototxt": trained,
    "solver.prototxt": trained,
    "images.txt": lambda: batches("ImageData"),
    "tables.txt": lambda: batches("HDF5Data"),
    "windows.txt": lambda: batches("WindowData"),
}
READERS = TEXTS | {
    "run_iter_1.caffemodel": lambda: loaded("run_iter_1.caffemodel"),
    "run_iter_1.caffemodel.h5": lambda: loaded("run_iter_1.caffemodel.h5"),
    "run_iter_1.solverstate": lambda: trained("run_iter_1.solverstate"),
    "run_iter_1.solverstate.h5": lambda: trained("run_iter_1.solverstate.h5"),
    "mean.binaryproto": lambda: batches("Data", "mirror: true", 'mean_file: "mean.binaryproto"'),
    "lmdb/data.mdb": lambda: batches("Data"),
    "1.h5": lambda: batches("HDF5Data"),
    "1.png": lambda: batches("ImageData"),
}


@pytest.fixture(scope="module")
def good_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    with pytest.MonkeyPatch.context() as patch, dg.device_scope("reference"):
        patch.chdir(folder)
        runs.write_data(folder)
        write_blob_file("mean.binaryproto", np.ones((1, 3, 6, 6)))
        Path("net.prototxt").write_text(inputs(data=(2, 4), label=(2,)) + runs.classifier())
        for form in ("HDF5", "BINARYPROTO"):
            Path("solver.prototxt").write_text(
                f'net: "net.prototxt"\n{SGD}\nsnapshot_prefix: "run"\nsnapshot_format: {form}\n'
            )
            solver = caffe.get_solver("solver.prototxt")
            solver.step(1)
            solver.snapshot()
    return folder


@pytest.fixture
def _files(good_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(good_files, tmp_path / "copy"))


def result_of(name):
    dg.set_random_seed(0)
    return READERS[name]()


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize("name", READERS)
def test_a_wrong_file_is_named_with_its_cause_and_the_right_one_then_works(name):
    path, expected = Path(name), result_of(name)
    good = path.read_bytes()
    wrong = {
        b"": "is empty",
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n": "Git LFS",
        b"\n<!DOCTYPE html><html>Quota exceeded</html>": "web page",
        b"\x1f\x8b\x08\0\0\0\0\0": "gzip",
        b"PK\x03\x04\0\0\0\0": "zip",
        Path("run_iter_1.caffemodel" if name in TEXTS else "net.prototxt").read_bytes(): (
            "binary" if name in TEXTS else "text file|HDF5|unknown|corrupt"
        ),
    }
    if name not in TEXTS:
        wrong[good[: len(good) // 2 + 1]] = "truncated"
    for content, cause in [*wrong.items(), (None, "does not exist|has no data.mdb")]:
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(dg.Error, match=cause) as caught:
            result_of(name)
        assert path.parts[0] in str(caught.value)
        assert caught.value.fix
    path.write_bytes(good)
    np.testing.assert_array_equal(result_of(name), expected)


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize("name", TEXTS)
def test_texts_as_people_save_them(name):
    text, expected = Path(name).read_text(), result_of(name)
    saved = [text.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")]
    saved += [text.replace("\n", end).encode() for end in ("\r\n", "\r", " \t\n\n  ", "\r\r\n")]
    saved += [text.replace(" ", "\t").encode(), text.rstrip().encode(), text.encode() + b"\x1a"]
    # Two files, joined by `cat`.
    saved.append(codecs.BOM_UTF8 + text.replace("\n", "\n\ufeff", 1).encode())
    if name != "windows.txt":  # in which "#" starts an image
        saved += [f"# 训练数据\n{text}".encode(code) for code in ("gbk", "utf-8")]
    for content in saved:
        Path(name).write_bytes(content)
        np.testing.assert_array_equal(result_of(name), expected, err_msg=repr(content[:60]))


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize(
    ("name", "listed"), [("images.txt", "0.png"), ("tables.txt", "0.h5"), ("windows.txt", "0.png")]
)
def test_listed_paths_with_spaces(name, listed):
    text, expected = Path(name).read_text(), result_of(name)
    spaced = Path(listed).rename(f"my 2 {listed}").name
    Path(name).write_text(text.replace(listed, spaced, 1))
    np.testing.assert_array_equal(result_of(name), expected)


def test_an_image_list_from_a_spreadsheet(tmp_path):
    (tmp_path / "list.txt").write_text('"a b.png"\t"1"\nc.png\t1E+01\nd 2.png \t 3.0\n')
    entries = [(x.name, x.label) for x in read_image_list(str(tmp_path / "list.txt"), "")]
    assert entries == [("a b.png", 1), ("c.png", 10), ("d 2.png", 3)]


@pytest.mark.usefixtures("_files")
def test_hdf5_members_that_are_no_datasets_or_not_named_in_utf8():
    with h5py.File("1.h5", "w") as file:
        file[b"d\xffta"] = np.ones(3)
        file["data"] = np.dtype("f4")
    with pytest.raises(FormatError, match="has no dataset 'data'"):
        batches("HDF5Data")


def test_postscript_is_never_handed_to_an_interpreter(tmp_path):
    (tmp_path / "a.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\nshowpage\n")
    with pytest.raises(FormatError, match="its format is unknown"):
        caffe.io.load_image(tmp_path / "a.jpg")


@pytest.mark.parametrize("save", [caffe.Net.save, caffe.Net.save_hdf5])
def test_layers_that_got_no_weights_are_named(tmp_path, save):
    shared = 'param { name: "w" } param { name: "b" }'
    text = inputs(x=(1, 2)) + dense("x", "kept", 2, outside=shared)
    save(make_net(tmp_path, text), tmp_path / "weights")
    text += dense("kept", "tied", 2, outside=shared)
    with warnings.catch_warnings(action="error"):
        make_net(tmp_path, text).copy_from(tmp_path / "weights")
    with pytest.warns(UserWarning, match=r"no weights for the layers \['new'\],"):
        make_net(tmp_path, text + dense("tied", "new", 2)).copy_from(tmp_path / "weights")


INDEXED = {
    "SoftmaxWithLoss": ("x index", ""),
    "MultinomialLogisticLoss": ("x index", ""),
    "InfogainLoss": ("x index gains", ""),
    "HingeLoss": ("x index", ""),
    "Accuracy": ("x index", ""),
    "BatchReindex": ("x index", ""),
    "Embed": ("index", "embed_param { input_dim: 3 num_output: 2 }"),
}


@pytest.mark.parametrize("kind", INDEXED)
def test_an_index_out_of_range_raises_and_the_net_goes_on(tmp_path, backend, kind):
    bottoms, settings = INDEXED[kind]
    text = inputs(x=(3, 3), index=(3,), gains=(3, 3)) + layer(kind, bottoms, "y", settings)
    with dg.device_scope("gpu" if backend.name == "cuda" else backend.name):
        net, x = make_net(tmp_path, text), np.arange(1, 10).reshape(3, 3) / 10
        expected = net.forward(x=x, index=[0, 2, 1], gains=x)["y"].copy()
        for bad in (3, -1, 1e30, np.nan):
            with pytest.raises(BadIndexError, match="layer 'y'"):
                net.forward(x=x, index=[0, bad, 1], gains=x)
        np.testing.assert_array_equal(net.forward(x=x, index=[0, 2, 1], gains=x)["y"], expected)


def test_detections_from_no_priors(tmp_path):
    settings = "detection_output_param { num_classes: 2 }"
    text = inputs(loc=(1, 8), conf=(1, 4), priors=(0, 2, 8))
    with pytest.raises(ShapeError, match=r"the priors have shape \(0, 2, 8\)"):
        make_net(tmp_path, text + layer("DetectionOutput", "loc conf priors", "y", settings))


def test_a_bad_label_changes_no_weight(tmp_path):
    solver = make_solver(tmp_path, LENET)
    before = weights(solver.net)
    solver.net.blobs["label"].data[0] = 3
    with pytest.raises(BadIndexError):
        solver.step(1)
    np.testing.assert_array_equal(weights(solver.net), before)
