"""What is fuzzed. A target damages a good file in the working directory, and then uses it."""

import importlib.util
import io
import re
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import lmdb
import numpy as np
from google.protobuf import text_format
from PIL import Image

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.caffe.data.writing import new_database
from dragonlite.caffe.formats.weights import write_blob_file
from dragonlite.proto import caffe_pb2
from tests.fuzz import mutations
from tests.support import fork_cases, layer_cases, runs
from tests.support.nets import LENET, inputs, layer

OLD_SYNTAXES = [
    'input: "x" input_dim: [2, 3, 4, 4] layers { name: "c" type: CONVOLUTION bottom: "x" top: "y" '
    "blobs_lr: [1, 2] weight_decay: [1, 0] convolution_param { num_output: 2 kernel_size: 3 } }",
    'input: "x" input_dim: [2, 3, 4, 4] layers { layer { name: "p" type: "padding" pad: 1 } '
    'bottom: "x" top: "p" } layers { layer { name: "c" type: "conv" num_output: 2 kernelsize: 3 } '
    'bottom: "p" top: "y" }',
]
DETECTORS = [
    inputs(loc=(1, 8), conf=(1, 4), priors=(1, 2, 8))
    + layer(
        "DetectionOutput",
        "loc conf priors",
        "y",
        "detection_output_param { num_classes: 2 keep_top_k: 3 nms_param { top_k: 4 } }",
    ),
    inputs(scores=(1, 18, 2, 2), boxes=(1, 36, 2, 2), info=(1, 3))
    + layer("Proposal", "scores boxes info", "y", "proposal_param { feat_stride: 16 }"),
]
SOURCES = {kind: layer(kind, "", "data label", text) for kind, text in runs.SOURCES.items()}
NETS = [case.text for module in (layer_cases, fork_cases) for case in module.CASES.values()]
NETS += [LENET, *OLD_SYNTAXES, *DETECTORS, *SOURCES.values()] * 3
TYPES = sorted(caffe.layer_type_list())
SOLVER = (
    'net: "small.prototxt" base_lr: 0.01 momentum: 0.9 lr_policy: "step" stepsize: 2 gamma: 0.5 '
    'display: 1 test_iter: 1 test_interval: 2 max_iter: 3 snapshot_prefix: "run" random_seed: 1 '
)
# A damaged prototxt must not name a file outside the working directory.
_LEAVES_FOLDER = re.compile(r"""["'](/|\\[0-7xuU])|\.\.""")
# Larger nets are built but not run: they would only be slow.
_MOST_VALUES = 20_000


def write_good_files():
    runs.write_data(Path())
    write_blob_file("mean.binaryproto", np.ones((1, 3, 6, 6)))
    Path("small.prototxt").write_text(SOURCES["HDF5Data"] + runs.classifier("BatchNorm", "Dropout"))
    for name in ("HDF5", "BINARYPROTO"):
        Path("solver.prototxt").write_text(f"{SOLVER} snapshot_format: {name}")
        solver = caffe.get_solver("solver.prototxt")
        solver.step(1)
        solver.snapshot()
    for path in Path().glob("run_iter_1.*"):  # out of the way of the fuzzed solvers' snapshots
        path.rename(f"good{''.join(path.suffixes)}")
    for suffix in ("", ".h5"):
        Path(f"run_iter_1.caffemodel{suffix}").hardlink_to(f"good.caffemodel{suffix}")
    rounded = caffe.Net("small.prototxt", caffe.TEST, weights="good.caffemodel")
    dg.quantize(rounded, [{}], tolerance=1)
    rounded.save("good.int8")


@contextmanager
def _damaged(name, rng, damage=mutations.damaged_bytes):
    path = Path(name)
    good = path.read_bytes()
    if name.endswith(".h5") and rng.random() < 0.5:
        damage = mutations.rearranged_hdf5
    path.write_bytes(damage(good, rng))
    try:
        yield name
    finally:
        path.write_bytes(good)


def _write_prototxt(text, message_type, rng):
    if rng.random() < 0.15:
        damage = rng.choice([mutations.damaged_text, mutations.damaged_bytes])
        content = damage(text.encode(), rng)
    else:
        message = text_format.Parse(text, message_type())
        for _ in range(rng.choice([1, 1, 2, 3])):
            mutations.change_message(message, rng, TYPES)
        content = text_format.MessageToString(message).encode()
    leaves = _LEAVES_FOLDER.search(content.replace(b"\0", b"").decode("latin-1"))
    Path("case.prototxt").write_bytes(text.encode() if leaves else content)
    return "case.prototxt"


def _is_small(net):
    blobs = [*net.blobs.values(), *(blob for blobs in net.params.values() for blob in blobs)]
    return sum(blob.count for blob in blobs) <= _MOST_VALUES


def net(rng):
    path = _write_prototxt(rng.choice(NETS), caffe_pb2.NetParameter, rng)
    net = caffe.Net(path, rng.choice([caffe.TRAIN, caffe.TEST]))
    if _is_small(net):
        value = rng.choice([0, 0, 1, 1, *mutations.REALS])
        for name in net.inputs:
            net.blobs[name].data[...] = value
        net.forward()
        net.backward()


def compiled_net(rng):
    with dg.device_scope("cpu"):
        net(rng)


def opencv_net(rng):
    path = _write_prototxt(rng.choice([LENET, *OLD_SYNTAXES]), caffe_pb2.NetParameter, rng)
    with _damaged("good.caffemodel", rng) as model:
        dg.dnn.readNetFromCaffe(path, rng.choice([None, model])).getUnconnectedOutLayersNames()


def solver(rng):
    solver = caffe.get_solver(_write_prototxt(SOLVER, caffe_pb2.SolverParameter, rng))
    p = solver.param
    if max([p.iter_size, *p.test_iter]) < 10 and all(map(_is_small, solver.test_nets)):
        solver.step(3)


def weights(rng):
    with _damaged(rng.choice(["good.caffemodel", "good.caffemodel.h5"]), rng) as path:
        caffe.Net("small.prototxt", caffe.TEST, weights=path)


def int8_weights(rng):
    """The checksum would stop nearly all damage, so it is made to fit."""

    def damage(content, rng):
        body = mutations.damaged_bytes(content[32:], rng)
        return content[:20] + zlib.crc32(body).to_bytes(4, "little") + content[24:32] + body

    with _damaged("good.int8", rng, damage) as path:
        caffe.Net("small.prototxt", caffe.TEST, weights=path).forward()


def state(rng):
    with _damaged(rng.choice(["good.solverstate", "good.solverstate.h5"]), rng) as path:
        solver = caffe.get_solver("solver.prototxt")
        solver.restore(path)
        solver.step(1)


def _read_batches(text):
    Path("case.prototxt").write_text(text)
    net = caffe.Net("case.prototxt", caffe.TRAIN)
    for _ in range(6):
        net.forward()


def mean(rng):
    with _damaged("mean.binaryproto", rng) as path:
        _read_batches(SOURCES["Data"].replace("mirror: true", f'mean_file: "{path}"'))


def listing(rng):
    lists = {"images.txt": "ImageData", "tables.txt": "HDF5Data", "windows.txt": "WindowData"}
    name = rng.choice(list(lists))
    with _damaged(name, rng, rng.choice([mutations.damaged_text, mutations.damaged_bytes])):
        _read_batches(SOURCES[lists[name]])


def table(rng):
    with _damaged("1.h5", rng):
        _read_batches(SOURCES["HDF5Data"])


def _image_file(rng):
    stream = io.BytesIO()
    image = Image.frombytes("RGB", (6, 6), rng.randbytes(108))
    image.save(stream, rng.choice(["PNG", "JPEG", "BMP", "TIFF", "GIF", "PPM", "WEBP"]))
    return mutations.damaged_bytes(stream.getvalue(), rng)


def image(rng):
    Path("case.image").write_bytes(_image_file(rng))
    Path("case.txt").write_text("case.image 0\n")
    if rng.random() < 0.5:
        caffe.io.load_image("case.image", rng.random() < 0.5)
    else:
        _read_batches(SOURCES["ImageData"].replace("images.txt", "case.txt"))


def record(rng):
    datum = caffe.io.array_to_datum(np.ones((3, 6, 6), rng.choice(["u1", "f4"])), 1)
    good, kind = datum.SerializeToString(), rng.randrange(3)
    if kind == 0:
        mutations.change_message(datum, rng, TYPES)
    elif kind == 1:
        datum = caffe_pb2.Datum(data=_image_file(rng), encoded=True)
    bad = mutations.damaged_bytes(good, rng) if kind == 2 else datum.SerializeToString()
    with _new_folder() as folder:
        with lmdb.open(folder, sync=False, lock=False) as base, base.begin(write=True) as records:
            for key, value in zip([b"a", b"b"], rng.sample([good, bad], 2), strict=True):
                records.put(key, value)
        _read_batches(SOURCES["Data"].replace('"lmdb"', f'"{folder}"'))


def database(rng):
    content = mutations.damaged_bytes(Path("lmdb/data.mdb").read_bytes(), rng)
    with _new_folder() as folder:
        Path(folder, "data.mdb").write_bytes(content)
        _read_batches(SOURCES["Data"].replace('"lmdb"', f'"{folder}"'))


def leveldb(rng):
    if not importlib.util.find_spec("plyvel"):
        return
    record = caffe.io.array_to_datum(np.ones((3, 6, 6), np.uint8), 1).SerializeToString()
    with _new_folder() as folder:
        with new_database(f"{folder}/base", "leveldb") as put:
            for key in (b"a", b"b", b"c"):
                put(key, record)
        path = rng.choice(sorted(Path(folder, "base").iterdir()))
        path.write_bytes(mutations.damaged_bytes(path.read_bytes(), rng))
        _read_batches(SOURCES["Data"].replace('"lmdb"', f'"{folder}/base"'))


def _new_folder():
    """A new folder each time, since an earlier case's net may still have the last one mapped."""
    return tempfile.TemporaryDirectory(dir=".")


#: With the share of the cases that each gets.
TARGETS = {net: 20, compiled_net: 4, solver: 3, weights: 2, state: 2, mean: 1, listing: 2}
TARGETS |= {table: 1, image: 2, record: 1, database: 1, leveldb: 1, opencv_net: 1, int8_weights: 2}
