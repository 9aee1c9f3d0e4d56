import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from dragonlite.caffe.formats import weights
from dragonlite.errors import FormatError
from dragonlite.proto import caffe_pb2

Net, Blob = caffe_pb2.NetParameter, caffe_pb2.BlobProto

float_arrays = hnp.arrays(np.float32, hnp.array_shapes(min_dims=0, max_dims=4, min_side=0))
named_arrays = st.lists(
    st.tuples(
        st.text(st.characters(codec="utf-8"), max_size=5), st.lists(float_arrays, max_size=2)
    ),
    min_size=1,
    max_size=3,
)
MODEL = Net(
    name="tiny", layer=[{"name": "dense", "blobs": [{"shape": {"dim": [2]}, "data": [1, 2]}]}]
).SerializeToString()
STATE = caffe_pb2.SolverState(iter=4, learned_net="tiny.caffemodel").SerializeToString()
MEAN = Blob(num=1, channels=1, height=1, width=2, data=[1, 2]).SerializeToString()


@pytest.fixture(scope="module")
def scratch_file(tmp_path_factory):
    return tmp_path_factory.mktemp("weights") / "scratch.bin"


def length_prefixed(tag, content):
    return tag + bytes([len(content)]) + content


@settings(derandomize=True, deadline=None, max_examples=60)
@given(named_arrays, st.sampled_from(["V2", "V1", "V0"]), st.booleans(), st.booleans())
def test_reads_what_protobuf_writes(scratch_file, layers, syntax, legacy, double):
    net = Net(name="net")
    for name, arrays in layers:
        if syntax == "V2":
            layer = net.layer.add(name=name, type="ReLU")
        elif syntax == "V1":
            layer = net.layers.add(name=name, type="RELU")
        else:
            layer = net.layers.add(top=["x"], layer={"name": name, "type": "relu"}).layer
        for array in arrays:
            blob = layer.blobs.add(diff=[9] * array.size)
            (blob.double_data if double else blob.data).extend(array.ravel().tolist())
            if legacy:
                blob.num, blob.channels, blob.height, blob.width = (1, 1, 1, 1, *array.shape)[-4:]
            else:
                blob.shape.dim.extend(array.shape)
    scratch_file.write_bytes(net.SerializeToString())

    for layer, (name, arrays) in zip(weights.read_caffemodel(scratch_file), layers, strict=True):
        assert (layer.name, layer.type.lower()) == (name, "relu")
        for blob, array in zip(layer.blobs, arrays, strict=True):
            assert blob.legacy == legacy and blob.fits(array.shape)
            assert blob.data.dtype == np.float32
            np.testing.assert_array_equal(blob.data.ravel(), array.ravel())


@settings(derandomize=True, deadline=None, max_examples=60)
@given(named_arrays)
def test_protobuf_reads_what_is_written(scratch_file, layers):
    given_layers = [
        (caffe_pb2.LayerParameter(name=name, top=["x"], blobs=[{}]), [a.T for a in arrays])
        for name, arrays in layers
    ]
    weights.write_caffemodel(scratch_file, "net", given_layers)

    net = Net.FromString(scratch_file.read_bytes())
    assert net.name == "net"
    for layer, (original, arrays) in zip(net.layer, given_layers, strict=True):
        assert (layer.name, list(layer.top), len(original.blobs)) == (original.name, ["x"], 1)
        for blob, array in zip(layer.blobs, arrays, strict=True):
            assert tuple(blob.shape.dim) == array.shape
            np.testing.assert_array_equal(list(blob.data), array.ravel())


@pytest.mark.parametrize(
    ("stored", "legacy", "wanted", "fits"),
    [
        ((1, 1, 2, 3), True, (2, 3), True),
        ((1, 1, 2, 3), False, (2, 3), False),
        ((2, 3, 1, 1), True, (2, 3), False),
        ((1, 1, 2, 3), True, (1, 1, 1, 2, 3), False),
        ((2, 3), False, (3, 2), False),
    ],
)
def test_fits(stored, legacy, wanted, fits):
    assert weights.StoredBlob(np.zeros(stored, np.float32), legacy).fits(wanted) == fits


@pytest.mark.parametrize(
    "values",
    [
        b"\x2d" + struct.pack("<f", 1) + b"\x2d" + struct.pack("<f", 2),
        Blob(data=[1]).SerializeToString() + Blob(data=[2]).SerializeToString(),
        b"\x50\x02" + length_prefixed(b"\x62", struct.pack("<2e", 1, 2)),
    ],
    ids=["unpacked", "in two parts", "raw halves"],
)
def test_other_encodings_of_values(scratch_file, values):
    scratch_file.write_bytes(Blob(shape={"dim": [2]}).SerializeToString() + values)
    assert weights.read_blob_file(scratch_file).tolist() == [1, 2]


def test_a_forks_fields_are_skipped(scratch_file):
    not_an_input_param = length_prefixed(b"\xfa\x08", b"\x0a\xff")
    layer = Net.FromString(MODEL).layer[0].SerializeToString() + not_an_input_param
    scratch_file.write_bytes(length_prefixed(b"\xa2\x06", layer))
    assert weights.read_caffemodel(scratch_file)[0].blobs[0].data.tolist() == [1, 2]


def test_solver_state_round_trip(scratch_file):
    history = [np.arange(6, dtype=np.float32).reshape(2, 3)]
    weights.write_solverstate(scratch_file, weights.SolverState(300, "é.caffemodel", history, 2))
    assert caffe_pb2.SolverState.FromString(scratch_file.read_bytes()) == caffe_pb2.SolverState(
        iter=300,
        learned_net="é.caffemodel",
        history=[{"shape": {"dim": [2, 3]}, "data": range(6)}],
        current_step=2,
    )
    state = weights.read_solverstate(scratch_file)
    assert (state.iteration, state.learned_net, state.current_step) == (300, "é.caffemodel", 2)
    np.testing.assert_array_equal(state.history, history)


def test_arrays_for_keeping_are_aligned_and_writable(scratch_file):
    """Only a caffemodel's arrays may be views of the file."""
    scratch_file.write_bytes(MEAN)
    mean = weights.read_blob_file(scratch_file)
    weights.write_solverstate(scratch_file, weights.SolverState(1, "net", [mean], 0))
    (history,) = weights.read_solverstate(scratch_file).history
    for array in mean, history:
        assert array.flags.behaved


@pytest.mark.parametrize(
    ("read", "content", "fact"),
    [
        (weights.read_caffemodel, b"", "empty"),
        (weights.read_caffemodel, bytes(100), "corrupt"),
        (weights.read_caffemodel, b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (weights.read_caffemodel, b"<html><body>", "HTML"),
        (weights.read_caffemodel, b'name: "net"\nlayer { name: "a" }\n', "text file"),
        (weights.read_caffemodel, b"\x89HDF\r\n\x1a\n" + bytes(50), "HDF5"),
        (weights.read_caffemodel, STATE, "is a solver state"),
        (weights.read_caffemodel, MEAN, "is a blob file"),
        (weights.read_solverstate, MODEL, "is a caffemodel"),
        (weights.read_solverstate, MEAN, "is a blob file"),
        (weights.read_blob_file, MODEL, "is a caffemodel"),
        (weights.read_blob_file, b"\x93NUMPY\x01\x00", "NumPy"),
    ],
)
def test_files_of_the_wrong_kind(scratch_file, read, content, fact):
    scratch_file.write_bytes(content)
    with pytest.raises(FormatError, match=f"scratch.bin.*{fact}"):
        read(scratch_file)


def test_a_model_cut_anywhere_is_refused(scratch_file):
    for length in range(1, len(MODEL)):
        scratch_file.write_bytes(MODEL[:length])
        with pytest.raises(FormatError, match="truncated"):
            weights.read_caffemodel(scratch_file)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from([MODEL, STATE, MEAN]), st.integers(0, 35), st.binary(min_size=1, max_size=3))
def test_damage_raises_nothing_but_format_errors(scratch_file, content, start, damage):
    scratch_file.write_bytes(content[:start] + damage + content[start + len(damage) :])
    for read in (weights.read_caffemodel, weights.read_solverstate, weights.read_blob_file):
        with suppress(FormatError):
            read(scratch_file)
