"""The GPU's settings, and arrays that go in and out without a trip through the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from dragonlite.backends.cuda.driver import gpu_count as count
from dragonlite.backends.cuda.settings import configure
from dragonlite.caffe.engine.blob import Blob
from dragonlite.errors import DTypeError
from dragonlite.graph.tensor import Tensor
from dragonlite.runtime.devices import gpu_numbered
from dragonlite.runtime.gpu_arrays import GpuArray, is_on_gpu, write_blob

__all__ = ["configure", "count", "feed", "fetch", "synchronize"]


def feed(target: Tensor | Blob, array: Any) -> None:
    """Give a tensor, or a blob's data, a copy of a CuPy or PyTorch array that is on a GPU."""
    _require_holder(target)
    if not is_on_gpu(array):
        raise DTypeError(
            f"the {type(array).__name__} to feed is not on a GPU",
            fix="use set_value, or assign to blob.data",
        )
    if isinstance(target, Blob):
        write_blob(array, target.data_storage, "the array")
        return
    tensor = target.resolved()
    known = tensor.spec or tensor.storage
    dtype = known.dtype if known else tensor.declared_dtype
    value = GpuArray(array, dtype, f"the value of {tensor.label}")
    if tensor.storage is None or tensor.storage.shape != value.shape:
        tensor.set_value(np.broadcast_to(np.zeros((), dtype), value.shape))  # it checks the shape
    value.write_to(tensor._held())


def fetch(source: Tensor | Blob, index: int = 0) -> Any:
    """A copy of a tensor's value, or of a blob's data, as a CuPy array on GPU `index`."""
    _require_holder(source)
    if isinstance(source, Tensor):
        return gpu_numbered(index).copy_out(source._held())
    source._looks.add(source.data_storage)
    return gpu_numbered(index).copy_out(source.data_storage)


def synchronize(index: int = 0) -> None:
    """Wait for all that DragonLite has queued on that GPU. Only timing needs this."""
    gpu_numbered(index).synchronize()


def _require_holder(x: object) -> None:
    if not isinstance(x, Tensor | Blob):
        raise DTypeError(
            f"a {type(x).__name__} is neither a tensor nor a blob",
            fix="give net.blobs[name], or Tensor.Ref(name)",
        )
