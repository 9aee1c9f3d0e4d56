"""The ImageData and WindowData layers, and their lists."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dragonlite.caffe.data.image_list import read_image_list
from dragonlite.caffe.data.resize import resize
from dragonlite.errors import Error, FormatError
from tests.support.nets import layer, make_net

RGB = np.random.default_rng(0).integers(0, 256, (8, 8, 10, 3), dtype=np.uint8)
BGR = RGB[..., ::-1].transpose(0, 3, 1, 2).astype(np.float32)


@pytest.fixture(autouse=True)
def _images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("root").mkdir()
    for index, pixels in enumerate(RGB):
        Image.fromarray(pixels).save(f"root/{index}.png")
    Path("list").write_text("".join(f"{index}.png {index}\n" for index in range(8)))


def source_net(kind, settings, transform):
    block = f'{kind.lower()}_data_param {{ source: "list" root_folder: "root/" {settings} }}'
    return make_net(Path(), layer(f"{kind}Data", "", "x y", f"{block} transform_param {transform}"))


def test_images_wrap_around():
    net = source_net("Image", "batch_size: 5", "{ mean_value: 9 scale: 0.5 }")
    for expected in ([0, 1, 2, 3, 4], [5, 6, 7, 0, 1]):
        batch = net.forward()
        np.testing.assert_array_equal(batch["y"], expected)
        np.testing.assert_array_equal(batch["x"], (BGR[expected] - 9) / 2)


def test_each_pass_is_shuffled_anew():
    net = source_net("Image", "batch_size: 8 shuffle: true", "{}")
    orders = set()
    for _ in range(3):
        order = net.forward()["y"].astype(int)
        assert sorted(order) == list(range(8))
        np.testing.assert_array_equal(net.blobs["x"].data, BGR[order])
        orders.add(tuple(order))
    assert len(orders) == 3


def test_gray_and_resized():
    net = source_net("Image", "batch_size: 8 is_color: false new_height: 4 new_width: 5", "{}")
    halved = (RGB @ [0.299, 0.587, 0.114]).reshape(8, 1, 4, 2, 5, 2).mean(axis=(3, 5))
    np.testing.assert_allclose(net.forward()["x"], halved, atol=1.5)


@pytest.mark.parametrize("size", [(3, 4), (19, 7), (8, 23), (1, 1)])
def test_resizing_is_bilinear(size):
    zoom = (1, size[0] / 8, size[1] / 10)
    ndimage = pytest.importorskip("scipy.ndimage")
    expected = ndimage.zoom(BGR[0], zoom, order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(resize(BGR[0].astype(np.uint8), *size), expected, atol=1)


@pytest.mark.parametrize(
    ("spoil", "fact"),
    [
        (Path.unlink, "does not exist"),
        (lambda path: path.write_text("junk"), "cannot be decoded"),
        (Image.new("RGB", (2, 2)).save, "set new_height and new_width"),
    ],
)
def test_a_bad_image_names_its_layer_and_its_line(spoil, fact):
    spoil(Path("root/2.png"))
    net = source_net("Image", "batch_size: 4", "{}")
    with pytest.raises(Error, match=rf"(?s)net.prototxt:1: layer 'x'.*list:3: .*{fact}"):
        net.forward()


@pytest.mark.parametrize(
    "content",
    [
        b"a b.png 3\nc.png -1",
        b"\xef\xbb\xbfa b.png\t3 \r\n\r\nc.png   -1\r\n",
        b'# a comment\n"a b.png" 3.0\nc.png -1.000000e+00\n',
        "a b.png 3\nc.png -1\n".encode("utf-16"),
    ],
)
def test_spellings_of_the_list(content):
    Path("list").write_bytes(content)
    entries = [(x.path, x.label) for x in read_image_list("list", "root")]
    assert entries == [("root/a b.png", 3), ("root/c.png", -1)]


@pytest.mark.parametrize("line", ["b.png", "b.png,1", "b.png 0.5", "b.png 1 0 1", "b.png cat"])
def test_a_line_that_is_no_path_and_label(line):
    Path("list").write_text(f"a.png 1\n{line}\n")
    with pytest.raises(FormatError, match="list:2: "):
        read_image_list("list", "")


def window_net(windows, settings, transform="crop_size: 4"):
    Path("list").write_text(f"# 0\n0.png\n3 8 10\n{len(windows)}\n" + "\n".join(windows))
    return source_net("Window", settings, f"{{ {transform} }}")


def test_background_windows_come_first_and_middling_ones_never():
    net = window_net(
        ["7 0.9 1 2 4 5", "5 0.1 6 0 9 3", "3 0.4 0 0 3 3"],
        "batch_size: 8 fg_fraction: 0.25 bg_threshold: 0.3 scale: 2",
        "crop_size: 4 mean_value: 9",
    )
    batch = net.forward()
    np.testing.assert_array_equal(batch["y"], [0] * 6 + [7] * 2)
    crops = [BGR[0, :, 0:4, 6:10]] * 6 + [BGR[0, :, 2:6, 1:5]] * 2
    np.testing.assert_array_equal(batch["x"], (np.array(crops) - 9) * 2)


def test_context_beyond_the_image_is_zero_and_mirrors_with_it():
    settings = "batch_size: 16 fg_fraction: 1 context_pad: 2"
    net = window_net(["1 1 0 0 3 3"], settings, "crop_size: 8 mirror: true")
    # The box grows to 9 pixels, from -2 to 6. The 7 in the image go into 6 of the crop's 8.
    expected = np.zeros((3, 8, 8))
    expected[:, 2:, 2:] = resize(BGR[0, :, :7, :7].astype(np.uint8), 6, 6)
    kinds = {
        (np.array_equal(crop, expected), np.array_equal(crop, expected[..., ::-1]))
        for crop in net.forward()["x"]
    }
    assert kinds == {(True, False), (False, True)}


@pytest.mark.parametrize(
    ("window", "fact"),
    [
        ("1 1 0 0 3", "list:5: expected a whole y2, found the end"),
        ("0 1 0 0 3 3", "list:5: a foreground window has class 0"),
        ("1 0 0 0 3 3", "overlap of at least fg_threshold"),
        ("1 1 20 0 23 3", "list:5: the window .* has no pixels"),
    ],
)
def test_bad_windows(window, fact):
    with pytest.raises(Error, match=fact):
        window_net([window], "batch_size: 1 fg_fraction: 1").forward()
