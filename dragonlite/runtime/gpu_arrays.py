"""CuPy's and PyTorch's arrays on a GPU, as the values of storages."""

from __future__ import annotations

from typing import Any

from dragonlite.core.dtypes import DType
from dragonlite.core.storage import Storage
from dragonlite.errors import ShapeError
from dragonlite.runtime.devices import gpu_numbered

_DLPACK_CUDA = 2


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA


class GpuArray:
    """Another library's array on a GPU, checked to have elements that `dtype` can take."""

    def __init__(self, value: Any, dtype: DType | None, what: str):
        self.gpu = gpu_numbered(value.__dlpack_device__()[1])
        self._array = self.gpu.adopt(value, dtype, what)
        self.shape: tuple[int, ...] = self._array.shape

    def write_to(self, storage: Storage) -> None:
        self.gpu.copy_in(self._array, storage)


def write_blob(value: Any, storage: Storage, what: str) -> None:
    """Copy a GPU array into a blob's storage. The shapes must match, since a blob keeps its own."""
    array = GpuArray(value, storage.dtype, what)
    if array.shape != storage.shape:
        raise ShapeError(
            f"{what} has shape {array.shape}, but the blob has {storage.shape}",
            fix="call blob.reshape(*array.shape) first",
        )
    array.write_to(storage)
