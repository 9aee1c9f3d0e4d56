"""The forks' data layers, on generated files."""

import os

import numpy as np
import pytest
from PIL import Image

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.caffe.data.images import encode_image
from dragonlite.caffe.data.interpolation import resampled
from dragonlite.caffe.data.writing import new_database
from dragonlite.proto import caffe_pb2
from tests.support.nets import layer, make_net

# Each pixel's value tells its place.
PLACES = np.arange(12 * 16, dtype=np.uint8).reshape(12, 16)


@pytest.fixture
def batches(tmp_path, monkeypatch, reference):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PLACES).save("a.png")

    def batches(kind, settings, tops="x y", count=4, phase=caffe.TRAIN):
        net = make_net(tmp_path, layer(kind, "", tops, settings), phase)
        passes = (net.forward() for _ in range(count))
        return [[found[name].copy() for name in tops.split()] for found in passes]

    return batches


def write(name, text):
    with open(name, "w") as file:
        file.write(text)


def store(name, *messages):
    with new_database(name, "lmdb") as put:
        for number, message in enumerate(messages):
            put(b"%04d" % number, message.SerializeToString())


def datum(image):
    return caffe_pb2.Datum(encoded=True, data=encode_image(image, "PNG"))


LIST = 'source: "list" batch_size: 2'
CROP = "transform_param { crop_size: 8 mirror: true }"


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ImageSegData", f"image_data_param {{ {LIST} label_type: PIXEL }} {CROP}"),
        (
            "DenseImageData",
            f"dense_image_data_param {{ {LIST} crop_height: 8 crop_width: 8 mirror: true }}",
        ),
        (
            "ImageLabelData",
            (
                'image_label_data_param { image_list_path: "db" label_list_path: '
                f'"db" batch_size: 2 backend: LMDB }} {CROP}'
            ),
        ),
    ],
)
def test_labels_stay_on_their_pixels(batches, kind, settings):
    write("list", "a.png a.png\n")
    store("db", datum(PLACES[None]))
    found = batches(kind, settings)
    for images, labels in found:
        assert labels.shape == (2, 1, 8, 8)
        np.testing.assert_array_equal(images[:, :1], labels)
    assert len({labels[0, 0, 0, 0] for _, labels in found}) > 1


def test_deeplab_pads_with_the_ignored_label(batches):
    write("list", "a.png a.png\n")
    settings = (
        f"image_data_param {{ {LIST} label_type: PIXEL }} "
        "transform_param { crop_size: 16 mean_value: 9 }"
    )
    ((images, labels, sizes),) = batches("ImageSegData", settings, "x y z", 1)
    assert (labels[0, 0, 12:] == 255).all()
    assert not images[:, :, 12:].any()
    assert sizes[0].ravel().tolist() == [12, 16]


@pytest.mark.parametrize(("fork", "wanted"), [("hed", [0, 0, 1]), ("rcf", [0, 100 / 255, 1])])
def test_edge_maps(batches, fork, wanted):
    write("list", "a.png a.png\n")
    ((_, edges),) = batches(
        "ImageLabelmapData", f"image_data_param {{ {LIST} }} fork: '{fork}'", count=1
    )
    assert edges[0].ravel()[[0, 100, 130]] == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("settings", "pattern", "line", "frames"),
    [
        ("use_image: true sampling_rate: 2 new_length: 2", "%06d.jpg", "v 2 7", [2, 4]),
        ("new_length: 2", "image_%04d.jpg", "v 3 7", [3, 4]),
        ("new_length: 1 num_segments: 2 modality: RGB", "image_%04d.jpg", "v 6 7", [2, 5]),
    ],
)
def test_clips(batches, settings, pattern, line, frames):
    os.mkdir("v")
    for number in range(1, 7):
        Image.new("L", (8, 8), 10 * number).save("v/" + pattern % number)
    write("list", line)
    ((clips, labels),) = batches(
        "VideoData", f"video_data_param {{ {LIST} {settings} }}", count=1, phase=caffe.TEST
    )
    planes = clips[0, 0] if clips.ndim == 5 else clips[0, ::3]
    assert (planes.mean((1, 2)) / 10).round().tolist() == frames
    assert labels.ravel().tolist() == [7, 7]


def test_flownets_records(batches):
    flow = np.array([32, -16, 2**15 - 1, 0], "<i2")
    content = bytes([1, 2]) + flow.tobytes() + bytes([0b10])
    store("db", caffe_pb2.Datum(channels=4, height=1, width=2, data=content))
    block = (
        'source: "db" backend: LMDB batch_size: 1 slice_point: '
        "[1, 3] encoding: [UINT8, UINT16FLOW, BOOL1]"
    )
    ((image, moves, mask),) = batches("CustomData", f"data_param {{ {block} }}", "x y z", 1)
    assert (image.ravel().tolist(), mask.ravel().tolist()) == ([1, 2], [0, 1])
    np.testing.assert_array_equal(moves.ravel(), [1, -0.5, np.nan, 0])


def picture():
    """Black, with a white object from (16, 8) to (48, 40)."""
    image = np.zeros((3, 64, 64), np.uint8)
    image[:, 8:40, 16:48] = 255
    return image


def white_part(image):
    rows, columns = (np.flatnonzero((image[0] > 127).any(axis)) for axis in (1, 0))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]) / (image.shape[:0:-1] * 2)


def from_centre(box):
    return np.r_[box[:2] - box[2:] / 2, box[:2] + box[2:] / 2].clip(0, 1)


SAMPLER = "batch_sampler { sampler { min_scale: 0.7 max_scale: 1 } max_trials: 5 max_sample: 1 }"
DB = 'data_param { source: "db" backend: LMDB batch_size: 1 }'


@pytest.mark.parametrize(
    ("fork", "more", "resizing"),
    [
        ("ssd", SAMPLER, "height: 32 width: 48 resize_mode: FIT_LARGE_SIZE_AND_PAD"),
        (
            "ssd",
            SAMPLER,
            "height: 40 width: 40 resize_mode: FIT_SMALL_SIZE interp_mode: [CUBIC, AREA]",
        ),
        ("faceboxes", SAMPLER, "height: 48 width: 48"),
        ("mobilenet-yolo", "yolo_data_type: 1", "height: 48 width: 48"),
    ],
)
def test_boxes_stay_on_their_objects(batches, fork, more, resizing):
    record = caffe_pb2.AnnotatedDatum(datum=datum(picture()), type=caffe_pb2.AnnotatedDatum.BBOX)
    box = record.annotation_group.add(group_label=2).annotation.add().bbox
    box.xmin, box.ymin, box.xmax, box.ymax = 0.25, 0.125, 0.75, 0.625
    store("db", record)
    transform = f"transform_param {{ mirror: true resize_param {{ {resizing} }} }}"
    for images, labels in batches(
        "AnnotatedData", f"{DB} annotated_data_param {{ {more} }} {transform} fork: '{fork}'"
    ):
        row = labels[0, 0, 0]
        assert (from_centre(row[1:]) if len(row) == 5 else row[3:7]) == pytest.approx(
            white_part(images[0]), abs=0.05
        )


def test_yolov2s_boxes_stay_on_their_objects(batches):
    record = datum(picture())
    record.float_data[:] = 3, 0, 0.5, 0.375, 0.5, 0.5
    store("db", record)
    for images, labels in batches("BoxData", DB):
        assert labels[0, 0] == 3
        assert from_centre(labels[0, 1:5]) == pytest.approx(white_part(images[0]), abs=0.05)


def test_cascades_images_objects_and_anchors(batches):
    Image.fromarray(picture()[0]).save("b.png")
    write("list", "# 0\nb.png\n3\n64\n64\n1\n2 0 0 16 8 47 39\n0\n")
    block = 'source: "list" batch_size: 1 resize_height: 96 resize_width: 96'
    anchors = "stride: 8 field_w: 48 field_h: 48 output_gt_boxes: true"
    settings = f"detection_data_param {{ {block} {anchors} }} transform_param {{ mirror: true }}"
    for images, grid, objects in batches("DetectionData", settings, "x y z"):
        assert objects.ravel()[1:5] / 96 == pytest.approx(white_part(images[0]), abs=0.03)
        rows, columns = np.nonzero(grid[0, 0] == 2)
        assert (np.mean([columns, rows], 1) + 0.5) * 8 == pytest.approx([48, 36], abs=4)
    ((images, objects, size),) = batches("EvalData", f"eval_data_param {{ {block} }}", "x y z", 1)
    assert objects.ravel()[1:6] == pytest.approx([24, 12, 70.5, 58.5, 2])
    assert size.ravel().tolist() == list(images.shape[2:]) == [96, 96]


def test_a_bad_line_is_named(batches):
    write("list", "a.png a.png\na.png\n")
    with pytest.raises(dg.Error, match=r"(?s)list:2.*image labels"):
        batches("DenseImageData", f"dense_image_data_param {{ {LIST} }}")


@pytest.mark.parametrize("method", ["NEAREST", "LINEAR", "AREA", "CUBIC", "LANCZOS4"])
@pytest.mark.parametrize("size", [(5, 7), (6, 8), (29, 20), (7, 33)])
def test_resizing_is_opencvs(method, size, rng):
    cv2 = pytest.importorskip("cv2")
    image = rng.integers(256, size=(12, 16, 3), dtype=np.uint8)
    wanted = cv2.resize(image, size[::-1], interpolation=getattr(cv2, f"INTER_{method}"))
    found = resampled(image.transpose(2, 0, 1), *size, method).transpose(1, 2, 0)
    assert np.abs(found.astype(int) - wanted).max() <= 1
