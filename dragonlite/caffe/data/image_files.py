"""The ImageData layer's source."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dragonlite.caffe.data.entries import Listed
from dragonlite.caffe.data.image_list import ListedImage, read_image_list
from dragonlite.caffe.data.images import read_image
from dragonlite.caffe.data.place import Place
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
        self._transform = ImageTransform(layer.transform_param, phase)
        self.place = Place.first(rng)
        images = read_image_list(settings.source, settings.root_folder)
        self._images = Listed([(image.location, image) for image in images], settings.shuffle)
        start = self.place.first_sample(settings.batch_size, settings.rand_skip)
        ((location, first),) = self._images.read(self.place, start, 1)
        with naming(location):
            shape = self._transform.shape_for(self._read(first))
        self.shapes: list[tuple[int, ...]] = [(settings.batch_size, *shape), (settings.batch_size,)]

    def next_batch(self) -> Batch:
        images: list[NDArray[np.float32]] = []
        labels = []
        count = self._settings.batch_size
        start = self.place.first_sample(count, self._settings.rand_skip)
        self._transform.begin_batch(self.place)
        self.place = self.place.following()
        for location, entry in self._images.read(self.place, start, count):
            with naming(location):
                images.append(self._transform.single(self._read(entry)))
                require_same_shape(images[-1], images[0], "set new_height and new_width")
            labels.append(entry.label)
        return [np.concatenate(images), np.array(labels, np.float32)]

    def close(self) -> None:
        """No file stays open."""

    def _read(self, entry: ListedImage) -> NDArray[np.uint8]:
        settings = self._settings
        image = read_image(entry.path, settings.is_color)
        if settings.new_height:
            return resize(image, settings.new_height, settings.new_width)
        return image
