import io
import os
import subprocess
import sys

import lmdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dragonlite.caffe.data import DatabaseSource, write_lmdb
from dragonlite.caffe.formats.weights import write_blob_file
from dragonlite.errors import Error, FileError, FormatError, MissingFileError, NetError, ShapeError
from dragonlite.proto import caffe_pb2

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 3, 6, 7), dtype=np.uint8)
LABELS = np.array([0, 7, 300, -1, 2])


def lmdb_source(path, batch_size=5, phase=caffe_pb2.TEST, tops=("x", "y"), seed=0, **transform):
    layer = caffe_pb2.LayerParameter(
        top=tops,
        data_param={"source": str(path), "batch_size": batch_size, "backend": "LMDB"},
        transform_param=transform,
    )
    return DatabaseSource(layer, phase, np.random.default_rng(seed))


def store_records(path, records):
    with lmdb.open(str(path), sync=False) as environment, environment.begin(write=True) as writer:
        for index, record in enumerate(records):
            writer.put(b"key%03d" % index, record)
    return path


def datum_bytes(image, **fields):
    channels, height, width = image.shape
    if image.dtype == np.uint8:
        fields["data"] = image.tobytes()
    else:
        fields["float_data"] = image.ravel().tolist()
    datum = caffe_pb2.Datum(channels=channels, height=height, width=width, **fields)
    return datum.SerializeToString()


def png_datum(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return caffe_pb2.Datum(data=file.getvalue(), encoded=True, label=3).SerializeToString()


@pytest.fixture
def database(tmp_path):
    write_lmdb(tmp_path / "db", IMAGES, LABELS)
    return tmp_path / "db"


@pytest.mark.parametrize("batch_size", [1, 3, 12])
def test_batches_wrap_around_and_are_the_callers_to_keep(database, batch_size):
    source = lmdb_source(database, batch_size)
    assert source.shapes == [(batch_size, 3, 6, 7), (batch_size,)]
    images, labels = zip(*[source.next_batch() for _ in range(4)], strict=True)
    order = np.arange(4 * batch_size) % 5
    np.testing.assert_array_equal(np.concatenate(images), IMAGES[order])
    np.testing.assert_array_equal(np.concatenate(labels), LABELS[order])
    assert all(top.dtype == np.float32 and top.flags.carray for top in images + labels)
    assert os.listdir(database) == ["data.mdb"]


def test_one_top(database):
    source = lmdb_source(database, tops=["x"])
    assert [top.shape for top in source.next_batch()] == source.shapes == [IMAGES.shape]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(
        st.fixed_dictionaries(
            {"dtype": st.sampled_from(["u1", "u1", "u1", "f4"])},
            optional={"label": st.integers(-(2**24), 2**24), "encoded": st.just(False)},
        ),
        min_size=1,
        max_size=5,
    ),
    st.integers(1, 4),
)
def test_reads_what_protobuf_writes(tmp_path_factory, datums, batch_size):
    records = [
        datum_bytes(image.astype(fields.pop("dtype")), **fields)
        for image, fields in zip(IMAGES, map(dict, datums), strict=False)
    ]
    source = lmdb_source(store_records(tmp_path_factory.mktemp("db"), records), batch_size)
    for step in range(3):
        images, labels = source.next_batch()
        order = (np.arange(batch_size) + step * batch_size) % len(datums)
        np.testing.assert_array_equal(images, IMAGES[order])
        assert labels.tolist() == [datums[index].get("label", 0) for index in order]


def test_mean_values_central_crop_and_scale(database):
    images, _ = lmdb_source(database, mean_value=[1, 2, 3], crop_size=4, scale=0.5).next_batch()
    expected = (IMAGES[:, :, 1:5, 1:5] - np.reshape([1.0, 2, 3], (3, 1, 1))) * 0.5
    np.testing.assert_array_equal(images, expected)


def test_the_mean_image_is_cropped_and_mirrored_with_each_image(tmp_path):
    write_lmdb(tmp_path / "db", IMAGES[:1], [0])
    write_blob_file(tmp_path / "mean", IMAGES[1:2])
    centred = IMAGES[0].astype(np.float32) - IMAGES[1]
    mean_file = str(tmp_path / "mean")
    whole, _ = lmdb_source(tmp_path / "db", 1, mean_file=mean_file).next_batch()
    np.testing.assert_array_equal(whole[0], centred)

    def crops(seed):
        transform = {"mean_file": mean_file, "crop_size": 5, "mirror": True}
        source = lmdb_source(tmp_path / "db", 200, caffe_pb2.TRAIN, seed=seed, **transform)
        return [image.tobytes() for image in source.next_batch()[0]]

    assert set(crops(0)) == {
        centred[:, top : top + 5, left : left + 5][..., ::step].tobytes()
        for top in range(2)
        for left in range(3)
        for step in (1, -1)
    }
    assert crops(0) == crops(0) != crops(1)


def test_encoded_images_come_in_bgr_order_or_as_forced(tmp_path):
    color = store_records(tmp_path / "color", [png_datum(IMAGES[0].transpose(1, 2, 0))])
    images, labels = lmdb_source(color, 1).next_batch()
    np.testing.assert_array_equal(images[0], IMAGES[0, ::-1])
    assert labels.tolist() == [3]
    luma = np.tensordot([0.299, 0.587, 0.114], IMAGES[0], axes=1)
    images, _ = lmdb_source(color, 1, force_gray=True).next_batch()
    np.testing.assert_allclose(images[0], [luma], atol=1)  # libpng rounds down

    gray = store_records(tmp_path / "gray", [png_datum(IMAGES[0, 0])])
    assert lmdb_source(gray, 1).shapes[0] == (1, 1, 6, 7)
    images, _ = lmdb_source(gray, 1, force_color=True).next_batch()
    np.testing.assert_array_equal(images[0], [IMAGES[0, 0]] * 3)


def test_sizes_may_vary_between_batches_or_before_a_crop(tmp_path):
    store_records(tmp_path, [datum_bytes(IMAGES[0]), datum_bytes(IMAGES[1].reshape(3, 7, 6))])
    source = lmdb_source(tmp_path, 1)
    assert [source.next_batch()[0].shape for _ in range(2)] == [(1, 3, 6, 7), (1, 3, 7, 6)]
    assert lmdb_source(tmp_path, 2, crop_size=4).next_batch()[0].shape == (2, 3, 4, 4)
    with pytest.raises(ShapeError, match=r"key001.*\(3, 7, 6\).*\(3, 6, 7\)"):
        lmdb_source(tmp_path, 2).next_batch()


def test_readers_of_one_database_are_independent(database):
    first, second = lmdb_source(database, 2), lmdb_source(database / "data.mdb", 2)
    first.next_batch()
    first.close()
    first.close()
    assert second.next_batch()[1].tolist() == [0, 7]
    with pytest.raises(NetError, match="closed"):
        first.next_batch()
    del second
    lmdb.open(str(database), readonly=True, lock=False).close()


def test_a_database_can_be_replaced_under_a_reader(database):
    old = lmdb_source(database)
    write_lmdb(database, IMAGES, [9] * 5)
    assert lmdb_source(database).next_batch()[1].tolist() == [9] * 5
    assert old.next_batch()[1].tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("record", "fact"),
    [
        (b"\xff\xff", "not a Datum"),
        (caffe_pb2.Datum(channels=1, height=2, width=2, data=b"abc").SerializeToString(), "3 val"),
        (caffe_pb2.Datum(encoded=True, data=b"abc").SerializeToString(), "cannot be decoded"),
        (datum_bytes(IMAGES[0])[:-5], "not a Datum"),
    ],
    ids=["garbage", "short", "bad image", "cut"],
)
def test_a_bad_record_is_named(tmp_path, record, fact):
    source = lmdb_source(store_records(tmp_path, [datum_bytes(IMAGES[0]), record]))
    with pytest.raises(FormatError, match=f"key001.*{fact}"):
        source.next_batch()


@pytest.mark.parametrize(
    ("options", "fact"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"crop_size": 7}, "6 x 7"),
        ({"mean_value": [1, 2]}, "2 mean_values"),
        ({"mean_value": [1], "mean_file": "mean"}, "both"),
        ({"force_color": True, "force_gray": True}, "both"),
    ],
)
def test_bad_settings(database, options, fact):
    with pytest.raises(Error, match=fact):
        lmdb_source(database, **options)


def test_a_mean_of_another_shape(database, tmp_path):
    write_blob_file(tmp_path / "mean", np.zeros((1, 3, 4, 4)))
    with pytest.raises(ShapeError, match=r"\(3, 4, 4\).*\(3, 6, 7\)"):
        lmdb_source(database, mean_file=str(tmp_path / "mean"), crop_size=4)


def test_an_lmdb_is_recognised_when_the_backend_is_left_out(database):
    layer = caffe_pb2.LayerParameter(top=["x"], data_param={"source": str(database)})
    layer.data_param.batch_size = 5
    (images,) = DatabaseSource(layer, caffe_pb2.TEST, np.random.default_rng()).next_batch()
    np.testing.assert_array_equal(images, IMAGES)


def test_bad_databases(database, tmp_path):
    with pytest.raises(MissingFileError, match="absent"):
        lmdb_source(tmp_path / "absent")
    with pytest.raises(FormatError, match=r"no data\.mdb"):
        lmdb_source(tmp_path)
    with pytest.raises(FormatError, match="no records"):
        lmdb_source(store_records(tmp_path / "empty", []))
    for size in (os.path.getsize(database / "data.mdb") - 100, 100, 0):
        os.truncate(database / "data.mdb", size)
        with pytest.raises(FormatError, match="truncated" if size else "is empty"):
            lmdb_source(database)


@pytest.mark.parametrize(
    ("images", "labels", "fact"),
    [
        (IMAGES / 255, LABELS, "uint8"),
        (IMAGES[:, 0], LABELS, "N, C, H, W"),
        (IMAGES, LABELS[:4], r"\(4,\)"),
        (IMAGES, LABELS + 0.5, "whole numbers"),
    ],
)
def test_write_lmdb_refuses_what_a_datum_cannot_hold(tmp_path, images, labels, fact):
    with pytest.raises(Error, match=fact):
        write_lmdb(tmp_path / "db", images, labels)


def test_write_lmdb_needs_the_parent_folder(tmp_path):
    with pytest.raises(FileError, match="does not exist"):
        write_lmdb(tmp_path / "absent" / "db", IMAGES, LABELS)


def test_libraries_load_only_on_first_use(pytestconfig):
    script = "import sys, dragonlite.caffe.data; print({'lmdb', 'h5py', 'PIL'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)
    assert output.strip() == b"set()"
