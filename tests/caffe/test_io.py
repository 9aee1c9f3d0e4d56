"""`caffe.io`, `Classifier` and `Detector`, against scikit-image, SciPy and NumPy."""

import numpy as np
import pytest
from PIL import Image

import dragonlite.caffe as caffe
from dragonlite.errors import Error, ShapeError
from dragonlite.proto import caffe_pb2
from tests.support.nets import dense, inputs, make_net

skimage = pytest.importorskip("skimage")
ndimage = pytest.importorskip("scipy.ndimage")

MEAN = np.array([100.0, 110.0, 120.0])
SETTINGS = {"mean": MEAN, "raw_scale": 255, "input_scale": 0.01, "channel_swap": (2, 1, 0)}


def resized(image, size, order=1):
    low, span = image.min(), np.ptp(image)
    return skimage.transform.resize((image - low) / span, size, order, "constant") * span + low


def preprocessed(image):
    return ((image[..., ::-1] * 255 - MEAN) * 0.01).transpose(2, 0, 1)


@pytest.mark.parametrize("color", [True, False])
@pytest.mark.parametrize("kind", ["RGB.png", "RGB.jpg", "RGBA.png", "L.png", "P.png", "I;16.png"])
def test_load_image(tmp_path, rng, kind, color):
    mode, path = kind.split(".")[0], tmp_path / kind
    if mode == "I;16":
        Image.fromarray(rng.integers(0, 2**16, (5, 7), np.uint16)).save(path)
    else:
        rgba = Image.fromarray(rng.integers(0, 256, (5, 7, 4), np.uint8))
        (rgba if mode == "RGBA" else rgba.convert("RGB").convert(mode)).save(path)
    expected = np.atleast_3d(skimage.img_as_float(skimage.io.imread(path, as_gray=not color)))
    image = caffe.io.load_image(path, color)
    assert (image.shape, image.dtype) == ((5, 7, 3 if color else 1), np.float32)
    np.testing.assert_allclose(image, np.broadcast_to(expected[..., :3], image.shape), atol=1e-6)


@pytest.mark.parametrize("content", [None, b"", b"junk", b"<html>"])
def test_a_bad_image_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "cat.jpg").write_bytes(content)
    with pytest.raises(OSError, match=r"cat\.jpg") as caught:  # which is what scripts catch
        caffe.io.load_image(tmp_path / "cat.jpg")
    assert isinstance(caught.value, Error)


@pytest.mark.parametrize("order", range(6))
@pytest.mark.parametrize("size", [(23, 31), (4, 5), (20, 3), (1, 1), (9, 12)])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_resize_image(rng, channels, size, order):
    image = rng.normal(5, 3, (9, 12, channels)).astype(np.float32)
    if channels == 4:
        expected = ndimage.zoom(image, (size[0] / 9, size[1] / 12, 1), order=order)
    else:
        expected = resized(image, size, order)
    np.testing.assert_allclose(caffe.io.resize_image(image, size, order), expected, atol=1e-4)


def test_a_flat_image_stays_flat():
    result = caffe.io.resize_image(np.full((3, 3, 3), 7), (5, 2))
    np.testing.assert_array_equal(result, np.full((5, 2, 3), 7, np.float32), strict=True)


def ten_crops(image, height, width):
    y, x = image.shape[0] - height, image.shape[1] - width
    windows = np.lib.stride_tricks.sliding_window_view(image, (height, width, image.shape[2]))
    five = windows[[0, 0, y, y, y // 2], [0, x, 0, x, x // 2], 0]
    return np.concatenate([five, five[:, :, ::-1]])


def test_oversample(rng):
    images = rng.random((2, 7, 8, 3), np.float32)
    expected = np.concatenate([ten_crops(image, 4, 3) for image in images])
    np.testing.assert_array_equal(caffe.io.oversample(images, (4, 3)), expected)


def test_the_transformer_and_its_inverse(rng):
    transformer = caffe.io.Transformer({"data": (1, 3, 4, 5)})
    transformer.set_transpose("data", (2, 0, 1))
    for name, value in SETTINGS.items():
        getattr(transformer, f"set_{name}")("data", value)
    image = rng.random((8, 7, 3), np.float32)
    original, small = image.copy(), resized(image, (4, 5))
    sample = transformer.preprocess("data", image)
    np.testing.assert_allclose(sample, preprocessed(small), atol=1e-5)
    np.testing.assert_allclose(transformer.deprocess("data", sample[None]), small, atol=1e-5)
    transformer.preprocess("data", image[:4, :5])
    np.testing.assert_array_equal(image, original)


@pytest.mark.parametrize(
    ("call", "fact"),
    [
        (lambda t: t.set_raw_scale("date", 1), "did you mean 'data'"),
        (lambda t: t.set_mean("data", np.zeros(2)), "one value for each channel"),
        (lambda t: t.set_mean("data", np.zeros((1, 3, 4, 5))), "blobproto_to_array"),
        (lambda t: t.set_transpose("data", (0, 3, 1, 2)), "leave out the batch axis"),
        (lambda t: t.set_channel_swap("data", (1, 0)), "has 3 channels"),
        (lambda t: t.preprocess("data", np.zeros((9, 9))), "np.newaxis"),
        (lambda t: caffe.io.oversample([np.zeros((2, 2, 1))], (3, 3)), "does not fit"),
        (lambda t: caffe.io.array_to_datum(np.zeros((2, 2))), "np.newaxis"),
        (lambda t: caffe.io.blobproto_to_array(caffe_pb2.BlobProto(data=[1, 2])), "2 values"),
        (lambda t: caffe.io.blobprotovector_str_to_arraylist(b"\xff"), "not a BlobProtoVector"),
    ],
)
def test_mistakes(call, fact):
    with pytest.raises(Error, match=fact):
        call(caffe.io.Transformer({"data": (1, 3, 4, 5)}))


def test_messages():
    array = np.arange(6).reshape(1, 2, 3)
    blob = caffe.io.array_to_blobproto(array, -array)
    assert (list(blob.shape.dim), list(blob.data)) == ([1, 2, 3], [0, 1, 2, 3, 4, 5])
    np.testing.assert_array_equal(caffe.io.blobproto_to_array(blob, return_diff=True), -array)
    content = caffe.io.arraylist_to_blobprotovector_str([array, array[0]])
    assert [x.shape for x in caffe.io.blobprotovector_str_to_arraylist(content)] == [
        (1, 2, 3),
        (2, 3),
    ]
    for values, stored in ((array.astype(np.uint8), bytes(range(6))), (array / 2, b"")):
        datum = caffe.io.array_to_datum(values, 4)
        assert (datum.data, datum.label, datum.width) == (stored, 4, 3)
        np.testing.assert_array_equal(caffe.io.datum_to_array(datum), values, strict=True)


@pytest.fixture
def model(tmp_path):
    """The files of a linear net on 6 x 6 images, and the same net in NumPy."""
    net = make_net(tmp_path, inputs(data=(3, 3, 6, 6)) + dense("data", "ip", 4), caffe.TEST)
    net.save(tmp_path / "w")
    weight, bias = (blob.data for blob in net.params["ip"])
    return (tmp_path / "net.prototxt", tmp_path / "w"), (
        lambda image: weight @ preprocessed(image).ravel() + bias
    )


def test_classifier(model, rng):
    files, score = model
    images = [rng.random((20, 13, 3), np.float32), rng.random((5, 7, 3), np.float32)]
    expected = np.array([[*map(score, ten_crops(resized(x, (9, 8)), 6, 6))] for x in images])
    classifier = caffe.Classifier(*files, image_dims=(9, 8), **SETTINGS)
    np.testing.assert_allclose(classifier.predict(images), expected.mean(axis=1), atol=1e-4)
    np.testing.assert_allclose(classifier.predict(images, False), expected[:, 4], atol=1e-4)
    with pytest.raises(ShapeError, match="color=True"):
        caffe.Classifier(*files).predict([images[0][..., :1]])


def test_detector(model, rng, tmp_path):
    files, score = model
    pixels, path = rng.integers(0, 256, (20, 30, 3), np.uint8), tmp_path / "a.png"
    Image.fromarray(pixels).save(path)
    windows = [(2, 3, 8, 9), (0, 10, 20, 25)]
    detector = caffe.Detector(*files, **SETTINGS)
    found = detector.detect_windows([(path, windows)])
    assert [(x["filename"], x["window"]) for x in found] == [(path, x) for x in windows]
    expected = [score(resized(pixels[a:c, b:d] / 255, (6, 6))) for a, b, c, d in windows]
    np.testing.assert_allclose([x["prediction"] for x in found], expected, atol=1e-4)
    with pytest.raises(ShapeError, match="no part of an image"):
        detector.detect_windows([(path, [(25, 0, 30, 5)])])


def test_context_beyond_the_image_is_the_mean(model, rng):
    image = rng.random((20, 20, 3), np.float32)
    # A window of 8 pixels and a border of 2, from -2 to 10, go into 6 pixels with a border of 1.
    crop = caffe.Detector(*model[0], context_pad=1, **SETTINGS).crop(image, np.array([0, 0, 7, 7]))
    expected = np.tile(MEAN[::-1] / 255, (6, 6, 1))
    expected[1:, 1:] = resized(image[:10, :10], (5, 5))
    np.testing.assert_allclose(crop, expected, atol=1e-5)
