"""The DummyData and HDF5Output layers."""

from contextlib import contextmanager

import h5py
import numpy as np
import pytest

from dragonlite.errors import Error, FileError, NetError, ShapeError
from tests.support.nets import inputs, layer, make_net


def dummy_net(folder, settings):
    return make_net(folder, layer("DummyData", "", "a b", f"dummy_data_param {{ {settings} }}"))


def test_random_tops_are_drawn_again_and_constant_ones_keep_a_write(tmp_path):
    fillers = 'data_filler { value: 3 } data_filler { type: "gaussian" mean: 5 std: 2 }'
    net = dummy_net(tmp_path, f"shape {{ dim: 4000 }} {fillers}")
    first = net.forward()["b"].copy()
    assert (first.mean(), first.std()) == pytest.approx((5, 2), abs=0.15)
    net.blobs["a"].data[0] = 8
    second = net.forward()
    assert not np.array_equal(second["b"], first)
    np.testing.assert_array_equal(second["a"], [8] + [3] * 3999)


def test_the_four_old_sizes(tmp_path):
    batch = dummy_net(tmp_path, "num: 2 channels: [3, 1] height: 4 width: 5").forward()
    assert (batch["a"].shape, batch["b"].shape) == ((2, 3, 4, 5), (2, 1, 4, 5))
    assert not batch["a"].any()


@pytest.mark.parametrize(
    ("settings", "fact"),
    [("", "shape 0 times"), ("num: 1 shape { dim: 1 }", "both"), ("num: 1", "channels 0 times")],
)
def test_bad_dummy_shapes(tmp_path, settings, fact):
    with pytest.raises(NetError, match=f"net.prototxt:1: layer 'a'.*{fact}"):
        dummy_net(tmp_path, settings)


def output_net(folder, path):
    settings = f'hdf5_output_param {{ file_name: "{path.as_posix()}" }}'
    text = inputs(x=(2, 3), y=(2,)) + layer("ReLU", "x", "z")
    return make_net(folder, text + layer("HDF5Output", "z y", "", settings, "out"))


def test_each_pass_adds_rows_and_a_look_adds_none(tmp_path, rng):
    net = output_net(tmp_path, tmp_path / "out.h5")
    x, y = rng.normal(size=(4, 3)).astype(np.float32), np.arange(4)
    for rows in (slice(0, 2), slice(2, 4)):
        net.forward(x=x[rows], y=y[rows])
        np.testing.assert_array_equal(net.blobs["z"].data, np.maximum(x[rows], 0))
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(file["data"], np.maximum(x, 0).reshape(4, 3, 1, 1))
        np.testing.assert_array_equal(file["label"], y.reshape(4, 1, 1, 1))
    net.blobs["x"].reshape(2, 5)
    with pytest.raises(ShapeError, match="only the batch size"):
        net.forward()


def test_a_missing_folder_shows_as_the_net_is_built(tmp_path):
    with pytest.raises(Error, match=r"net.prototxt:3: layer 'out'.*does not exist"):
        output_net(tmp_path, tmp_path / "no" / "out.h5")


@contextmanager
def disk_of(nbytes):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_loses_only_the_pass_that_does_not_fit(tmp_path, reference):
    path = tmp_path / "out.h5"
    net, labels = output_net(tmp_path, path), []
    net.blobs["x"].reshape(2, 3000)
    for number in range(3):
        x, y = np.full((2, 3000), number), np.full(2, number)
        before = path.read_bytes() if number else b""
        for spare in (0, 3000, 20000):
            with pytest.raises(FileError, match="not full"), disk_of(len(before) + spare):
                net.forward(x=x, y=y)
            assert path.read_bytes() == before if number else not path.exists()
        net.forward(x=x, y=y)
        labels += [number] * 2
    with h5py.File(path) as file:
        assert file["label"][:].ravel().tolist() == labels == file["data"][:, -1].ravel().tolist()
        with pytest.raises(FileError, match="close it in any reader"):
            net.forward()
