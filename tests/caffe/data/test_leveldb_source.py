"""The Data layer on a LevelDB that plyvel wrote."""

import sys

import numpy as np
import pytest

import dragonlite.caffe as caffe
from dragonlite.errors import FileError, FormatError
from tests.support.nets import layer, make_net

plyvel = pytest.importorskip("plyvel")

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 2, 3, 4), dtype=np.uint8)


@pytest.fixture
def database(tmp_path):
    """Still open, with three records in a table and two in the log."""
    with plyvel.DB(str(tmp_path / "db"), create_if_missing=True) as database:
        for index, image in enumerate(IMAGES):
            datum = caffe.io.array_to_datum(image, index)
            database.put(b"%d" % index, datum.SerializeToString(), sync=True)
            if index == 2:
                database.compact_range(start=b"0", stop=b"9")
        yield database


def data_net(folder):
    settings = f'data_param {{ source: "{(folder / "db").as_posix()}" batch_size: 7 }}'
    return make_net(folder, layer("Data", "", "x y", settings))


def test_readers_share_an_open_database_and_leave_it_alone(tmp_path, database):
    before = {path: path.read_bytes() for path in (tmp_path / "db").iterdir()}
    for net in [data_net(tmp_path), data_net(tmp_path)]:
        batch = net.forward()
        np.testing.assert_array_equal(batch["y"], np.arange(7) % 5)
        np.testing.assert_array_equal(batch["x"], IMAGES[np.arange(7) % 5])
    assert {path: path.read_bytes() for path in (tmp_path / "db").iterdir()} == before


def test_a_lost_table(tmp_path, database):
    database.close()
    next((tmp_path / "db").glob("*.ldb")).unlink()
    with pytest.raises(FormatError, match=r"the LevelDB .* is truncated or corrupt"):
        data_net(tmp_path)


def test_without_plyvel_the_error_names_the_extra(tmp_path, database, monkeypatch):
    monkeypatch.setitem(sys.modules, "plyvel", None)
    with pytest.raises(FileError, match=r'pip install "\.\[leveldb\]"'):
        data_net(tmp_path)
