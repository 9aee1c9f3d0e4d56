"""`convert_imageset` and `compute_image_mean`, read back by the databases' own libraries."""

import io
from pathlib import Path

import lmdb
import numpy as np
import pytest
from PIL import Image

from dragonlite.proto import caffe_pb2

RGB = np.random.default_rng(0).integers(0, 256, (12, 4, 6, 3), dtype=np.uint8)
BGR = RGB[..., ::-1].transpose(0, 3, 1, 2)
CONVERT = "convert_imageset images/ list.txt out"


@pytest.fixture(autouse=True)
def _images(command):
    Path("images").mkdir()
    for index, pixels in enumerate(RGB):
        Image.fromarray(pixels).save(f"images/no {index}.png")
    Path("list.txt").write_text("".join(f"no {index}.png {index}\n" for index in range(len(RGB))))


def stored():
    with lmdb.open("out", readonly=True) as database, database.begin() as reader:
        return {key: caffe_pb2.Datum.FromString(value) for key, value in reader.cursor()}


def pixels_of(datums):
    return np.array([np.reshape(list(x.data), (x.channels, x.height, x.width)) for x in datums])


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "-nogray -noshuffle",
        "--gray=false -encoded=0",
        "-resize_width 3",
        "--resize-width=-1 -v 2",
    ],
)
def test_raw_images_keep_their_order(command, flags):
    assert command(f"{CONVERT} {flags}").endswith("Processed 12 files.\n")
    records = stored()
    assert list(records) == [b"%08d_no %d.png" % (index, index) for index in range(12)]
    assert [datum.label for datum in records.values()] == list(range(12))
    np.testing.assert_array_equal(pixels_of(records.values()), BGR)


def test_shuffling_keeps_labels_with_their_images(command):
    command(f"{CONVERT} --shuffle=true")
    labels = [datum.label for datum in stored().values()]
    assert labels != sorted(labels) == list(range(12))
    np.testing.assert_array_equal(pixels_of(stored().values()), BGR[labels])


def test_gray_at_half_the_size(command):
    command(f"{CONVERT} -gray -resize_height 2 -resize_width=3")
    halved = (RGB @ [0.299, 0.587, 0.114]).reshape(12, 1, 2, 2, 3, 2).mean(axis=(3, 5))
    np.testing.assert_allclose(pixels_of(stored().values()), halved, atol=1.5)


def test_encoded_images_are_the_files_themselves(command):
    command(f"{CONVERT} -encoded")
    for index, datum in enumerate(stored().values()):
        assert (datum.encoded, datum.data) == (True, Path(f"images/no {index}.png").read_bytes())


def test_encoding_in_another_format(command):
    command(f"{CONVERT} -encode_type jpg -gray")
    images = [Image.open(io.BytesIO(datum.data)) for datum in stored().values()]
    assert {(x.format, x.mode, x.size) for x in images} == {("JPEG", "L", (6, 4))}


def test_leveldb(command):
    plyvel = pytest.importorskip("plyvel")
    command(f"{CONVERT} -backend leveldb")
    assert "Number of channels: 3" in command("compute_image_mean -backend leveldb out")
    with plyvel.DB("out") as database:
        datums = [caffe_pb2.Datum.FromString(value) for _, value in database]
    np.testing.assert_array_equal(pixels_of(datums), BGR)


def test_unreadable_images_are_skipped_with_their_lines(command):
    Path("images/no 1.png").unlink()
    Path("images/no 2.png").write_text("junk")
    log = command(CONVERT)
    for fact in ("list.txt:2: skipped", "list.txt:3: skipped", "2 of 12 images were skipped"):
        assert fact in log
    assert [datum.label for datum in stored().values()] == [0, *range(3, 12)]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (f"{CONVERT} -check_size", "list.txt:6: 'no 5.png' has shape (3, 2, 2)"),
        (f"{CONVERT} -encode_type docx", "use png or jpg"),
        ("convert_imageset elsewhere/ list.txt out", "no listed image exists"),
        ("convert_imageset images/ list.txt db", "'db' already exists"),
        ("convert_imageset images/ list.txt no/out", "create the folder"),
        ("compute_image_mean images mean", "is not an LMDB"),
    ],
)
def test_mistakes_leave_no_files(command, line, complaint):
    Image.new("RGB", (2, 2)).save("images/no 5.png")
    before = set(Path().iterdir())
    assert complaint in command(line, 1)
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("flags", ["", "-encoded"])
def test_the_mean(command, flags):
    command(f"{CONVERT} {flags}")
    log = command("compute_image_mean out mean.binaryproto")
    blob = caffe_pb2.BlobProto.FromString(Path("mean.binaryproto").read_bytes())
    assert (blob.num, blob.channels, blob.height, blob.width) == (1, 3, 4, 6)
    np.testing.assert_allclose(blob.data, BGR.mean(axis=0).ravel(), rtol=1e-6)
    assert log.endswith(f"mean_value channel [2]: {RGB[..., 0].mean():g}\n")


def test_images_of_two_sizes_have_no_mean(command):
    Image.new("RGB", (2, 2)).save("images/no 5.png")
    command(CONVERT)
    assert "record '00000005_no 5.png'" in command("compute_image_mean out", 1)


@pytest.mark.parametrize("link", ["build/tools/compute_image_mean", "compute_image_mean.bin"])
def test_a_link_with_the_name_of_a_tool_is_that_tool(command, link):
    assert "mean_value channel [0]: 125" in command("db", program=link)
