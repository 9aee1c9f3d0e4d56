"""`blobFromImage` and `blobFromImages`, against NumPy and against OpenCV."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dragonlite import dnn
from dragonlite.errors import Error


@pytest.fixture(autouse=True)
def _own_resize(monkeypatch):
    """Once any test has imported OpenCV, its `resize` would stand in for ours."""
    monkeypatch.setattr(dnn.opencv, "loaded", lambda: None)


def test_channels_are_swapped_before_the_mean_and_the_scale(rng):
    images = rng.integers(256, size=(2, 4, 6, 3), dtype=np.uint8)
    blob = dnn.blobFromImages(images, 0.5, mean=(1, 2, 3), swapRB=True)
    assert blob.dtype == np.float32
    assert_array_equal(blob, ((images[..., ::-1] - [1, 2, 3]) / 2).transpose(0, 3, 1, 2))


def test_one_number_is_the_mean_of_the_first_channel_only():
    assert dnn.blobFromImage(np.zeros((1, 1, 3)), mean=5).ravel().tolist() == [-5, 0, 0]


@pytest.mark.parametrize(("dtype", "tolerance"), [("uint8", 0.5), ("float32", 1e-4)])
def test_half_the_size_is_the_mean_of_each_four_pixels(rng, dtype, tolerance):
    gray = rng.integers(256, size=(4, 6)).astype(dtype)
    expected = gray.reshape(1, 1, 2, 2, 3, 2).mean((3, 5))
    assert_allclose(dnn.blobFromImage(gray, size=(3, 2)), expected, atol=tolerance)


def test_crop_takes_the_middle(rng):
    gray = rng.integers(256, size=(4, 8), dtype=np.uint8)
    assert_array_equal(dnn.blobFromImage(gray, size=(4, 4), crop=True)[0, 0], gray[:, 2:6])


@pytest.mark.parametrize("resize", ["ours", "theirs"])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("crop", [False, True])
def test_opencv_gives_the_same_blob(rng, cv2, monkeypatch, resize, dtype, crop):
    if resize == "theirs":
        monkeypatch.setattr(dnn.opencv, "loaded", lambda: cv2)
    for channels, mean in [((3,), (104, 117, 123)), ((), 127.5)]:
        images = [rng.integers(256, size=s + channels).astype(dtype) for s in [(23, 31), (40, 17)]]
        for size in [(12, 9), (50, 64), (31, 23)]:
            arguments = images, 1 / 255, size, mean, bool(channels), crop
            ours, theirs = dnn.blobFromImages(*arguments), cv2.dnn.blobFromImages(*arguments)
            assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": None}, "the image is None"),
        ({"image": np.zeros((0, 4, 3))}, "cannot have shape"),
        ({"size": (4, -1)}, "whole pixels"),
        ({"mean": range(5)}, "mean has 5 values"),
        ({"ddepth": 0, "scalefactor": 2}, "ddepth is 0"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(Error, match=message):
        dnn.blobFromImage(**{"image": np.zeros((4, 4, 3), np.uint8)} | arguments)


def test_a_size_in_place_of_the_scale_is_refused():
    with pytest.raises(Error, match=r"(?s)scalefactor is \(300, 300\).*the order is"):
        dnn.blobFromImage(np.zeros((4, 6, 3), np.uint8), (300, 300))
