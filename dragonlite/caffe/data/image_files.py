"""The ImageData layer's source."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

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
        self._images = read_image_list(settings.source, settings.root_folder)
        #: The order of the images in the current pass, under that pass's key and number.
        self._orders: dict[tuple[int, int], NDArray[np.int64]] = {}
        first = self._entry(self.place.first_sample(settings.batch_size, settings.rand_skip))
        with naming(first.location):
            shape = self._transform.output_shape(self._read(first).shape)
        self.shapes: list[tuple[int, ...]] = [(settings.batch_size, *shape), (settings.batch_size,)]

    def next_batch(self) -> Batch:
        images: list[NDArray[np.float32]] = []
        labels = []
        count = self._settings.batch_size
        start = self.place.first_sample(count, self._settings.rand_skip)
        self._transform.begin_batch(self.place)
        self.place = self.place.following()
        for entry in map(self._entry, range(start, start + count)):
            with naming(entry.location):
                images.append(self._transform(self._read(entry)[np.newaxis]))
                require_same_shape(images[-1], images[0], "set new_height and new_width")
            labels.append(entry.label)
        return [np.concatenate(images), np.array(labels, np.float32)]

    def close(self) -> None:
        """No file stays open."""

    def _entry(self, sample: int) -> ListedImage:
        epoch, position = divmod(sample, len(self._images))
        key = self.place.key, epoch
        if key not in self._orders:
            self._orders = {key: self.place.order(len(self._images), self._settings.shuffle, epoch)}
        return self._images[int(self._orders[key][position])]

    def _read(self, entry: ListedImage) -> NDArray[np.uint8]:
        settings = self._settings
        image = read_image(entry.path, settings.is_color)
        if settings.new_height:
            return resize(image, settings.new_height, settings.new_width)
        return image
