from pathlib import Path

import h5py
import numpy as np
import pytest

from dragonlite.caffe.data import Hdf5Source
from dragonlite.errors import Error, FormatError, MissingFileError
from dragonlite.proto import caffe_pb2

ROWS = np.arange(16).reshape(8, 2)


def store_tables(path, **tables):
    with h5py.File(path, "w") as file:
        file.update(tables)


def hdf5_source(batch_size=3, source="list.txt", shuffle=False):
    settings = {"source": source, "batch_size": batch_size, "shuffle": shuffle}
    layer = caffe_pb2.LayerParameter(top=["x", "y"], hdf5_data_param=settings)
    return Hdf5Source(layer, np.random.default_rng(0))


@pytest.fixture(autouse=True)
def two_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store_tables("a.h5", x=ROWS[:5].astype(">f8"), y=np.arange(5, dtype=np.uint8))
    store_tables("b.h5", x=ROWS[5:].astype(np.float16), y=np.arange(5, 8))
    Path("list.txt").write_text("a.h5\nb.h5\n")


@pytest.mark.parametrize("batch_size", [1, 3, 19])
def test_batches_span_files_and_wrap_around(batch_size):
    source = hdf5_source(batch_size)
    assert source.shapes == [(batch_size, 2), (batch_size,)]
    xs, ys = zip(*[source.next_batch() for _ in range(9)], strict=True)
    order = np.arange(9 * batch_size) % 8
    np.testing.assert_array_equal(np.concatenate(xs), ROWS[order])
    np.testing.assert_array_equal(np.concatenate(ys), order)
    assert xs[0].dtype == ys[0].dtype == np.float32


def test_shuffling_gives_each_row_once_a_pass_in_a_new_order():
    source = hdf5_source(8, shuffle=True)
    passes = [source.next_batch() for _ in range(10)]
    for x, y in passes:
        assert sorted(y) == list(range(8))
        np.testing.assert_array_equal(x, ROWS[y.astype(int)])
    assert len({y.tobytes() for _, y in passes}) > 5
    assert {y[0] < 5 for _, y in passes} == {True, False}


@pytest.mark.parametrize(
    "content",
    [b"a.h5 b.h5", b'# files\r\n"a.h5"\r\n\r\n b.h5 \r\n', "a.h5\nb.h5".encode("utf-16")],
)
def test_spellings_of_the_list(content):
    Path("list.txt").write_bytes(content)
    assert hdf5_source(8).next_batch()[1].tolist() == list(range(8))


def test_a_path_with_a_space():
    Path("b.h5").rename("my data.h5")
    Path("list.txt").write_text("my data.h5\n")
    assert hdf5_source().next_batch()[1].tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("tables", "fact"),
    [
        ({"x": ROWS, "Y": np.arange(8)}, "did you mean 'Y'"),
        ({"x": ROWS, "y": np.arange(7)}, "number of rows"),
        ({"x": ROWS[:0], "y": np.arange(0)}, "no rows"),
        ({"x": ROWS, "y": 3}, "array of numbers"),
        ({"x": ROWS, "y": np.array([b"cat"] * 8)}, "array of numbers"),
        ({"x": ROWS[:, :1], "y": np.arange(8)}, r"but \(2,\) in 'a.h5'"),
    ],
)
def test_a_bad_file_is_named(tables, fact):
    store_tables("b.h5", **tables)
    with pytest.raises(Error, match=f"(?s)b.h5.*{fact}"):
        hdf5_source(8).next_batch()


def test_bad_lists():
    with pytest.raises(FormatError, match="must be a text file"):
        hdf5_source(source="a.h5")
    Path("list.txt").write_text("\n")
    with pytest.raises(FormatError, match="lists no"):
        hdf5_source()
    Path("list.txt").write_text("list.txt\n")
    with pytest.raises(FormatError, match="as an HDF5 file"):
        hdf5_source()
    Path("data").mkdir()
    Path("b.h5").rename("data/b.h5")
    Path("data/list.txt").write_text("a.h5\nb.h5\n")
    with pytest.raises(MissingFileError, match=r"(?s)list.txt:2: .*write 'data.b.h5'"):
        hdf5_source(source="data/list.txt")
