"""The MemoryData layer's source."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.source import Batch, require_settings
from dragonlite.errors import NetError
from dragonlite.proto import Message


class MemorySource:
    """Batches from the caller's arrays, wrapping around. As in Caffe, nothing is transformed.

    The arrays are borrowed, so writes to them show in later batches: never prefetch this source.
    """

    def __init__(self, layer: Message) -> None:
        require_settings(layer, "memory_data_param", "batch_size", "channels", "height", "width")
        settings = layer.memory_data_param
        self._batch_size: int = settings.batch_size
        self.shapes: list[tuple[int, ...]] = [
            (self._batch_size, settings.channels, settings.height, settings.width),
            (self._batch_size,),
        ]
        self._arrays: Batch = []
        self.place = Place()

    def reset(self, data: NDArray[np.float32], labels: NDArray[np.float32]) -> None:
        """Start again from the first row of these arrays."""
        _check_float32("data", data)
        _check_float32("labels", labels)
        if not data.flags.c_contiguous:
            raise NetError("data array must be C contiguous", fix="use np.ascontiguousarray(data)")
        sample = self.shapes[0][1:]
        if data.shape[1:] != sample:
            raise NetError(
                f"data array must be 4-d with samples of shape {sample}, but is {data.shape}",
                fix="order its axes as samples, channels, height, width, to suit memory_data_param",
            )
        count = len(data)
        if labels.shape not in ((count,), (count, 1, 1, 1)):
            raise NetError(
                f"labels array must have shape {(count,)} or {(count, 1, 1, 1)} to match the data,"
                f" but has shape {labels.shape}",
                fix="give one label for each sample",
            )
        if count == 0 or count % self._batch_size:
            raise NetError(
                f"the number of samples, {count}, must be a positive multiple of batch size"
                f" {self._batch_size}",
                fix="pad or trim the arrays, or change batch_size",
            )
        if self._arrays:  # the first ones may come after a snapshot has set the place
            self.place = Place()
        self._arrays = [data, labels.reshape(count, 1, 1, 1)]  # the shape that Caffe gives them

    def next_batch(self) -> Batch:
        if not self._arrays:
            raise NetError(
                "the MemoryData layer has no arrays to read",
                fix="call net.set_input_arrays(data, labels) first",
            )
        start = self.place.first_sample(self._batch_size) % len(self._arrays[0])
        self.place = self.place.following()
        return [np.array(array[start : start + self._batch_size]) for array in self._arrays]

    def close(self) -> None:
        self._arrays = []


def _check_float32(name: str, array: object) -> None:
    if not isinstance(array, np.ndarray) or array.dtype != np.float32:
        found = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
        raise NetError(
            f"{name} array must be float32, not {found}",
            fix=f"pass np.asarray({name}, dtype=np.float32)",
        )
