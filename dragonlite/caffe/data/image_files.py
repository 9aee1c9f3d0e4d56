"""The ImageData layer's source."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dragonlite.caffe.data.image_list import ListedImage, read_image_list
from dragonlite.caffe.data.images import read_image
from dragonlite.caffe.data.resize import resize
from dragonlite.caffe.data.source import Batch, naming, require_settings
from dragonlite.caffe.data.transform import ImageTransform, require_same_shape
from dragonlite.errors import NetError
from dragonlite.proto import Message


class ImageFileSource:
    """Batches of listed images and their labels. `shuffle` reorders them for each pass."""

    def __init__(self, layer: Message, phase: int, rng: np.random.Generator) -> None:
        require_settings(layer, "image_data_param", "source", "batch_size")
        self._settings = settings = layer.image_data_param
        if bool(settings.new_height) != bool(settings.new_width):
            raise NetError(
                "image_data_param has only one of new_height and new_width",
                fix="set both, or neither",
            )
        self._transform = ImageTransform(layer.transform_param, phase, rng)
        self._rng = rng
        self._images = read_image_list(settings.source, settings.root_folder)
        self._start_pass()
        if settings.rand_skip:
            self._position = int(rng.integers(settings.rand_skip)) % len(self._images)
        first = self._images[self._position]
        with naming(first.place):
            shape = self._transform.output_shape(self._read(first).shape)
        self.shapes: list[tuple[int, ...]] = [(settings.batch_size, *shape), (settings.batch_size,)]

    def next_batch(self) -> Batch:
        images: list[NDArray[np.float32]] = []
        labels = []
        for _ in range(self._settings.batch_size):
            if self._position == len(self._images):
                self._start_pass()
            entry = self._images[self._position]
            self._position += 1
            with naming(entry.place):
                images.append(self._transform(self._read(entry)[np.newaxis]))
                require_same_shape(images[-1], images[0], "set new_height and new_width")
            labels.append(entry.label)
        return [np.concatenate(images), np.array(labels, np.float32)]

    def close(self) -> None:
        """No file stays open."""

    def _start_pass(self) -> None:
        self._position = 0
        if self._settings.shuffle:
            self._images = [self._images[i] for i in self._rng.permutation(len(self._images))]

    def _read(self, entry: ListedImage) -> NDArray[np.uint8]:
        settings = self._settings
        image = read_image(entry.path, settings.is_color)
        if settings.new_height:
            return resize(image, settings.new_height, settings.new_width)
        return image
