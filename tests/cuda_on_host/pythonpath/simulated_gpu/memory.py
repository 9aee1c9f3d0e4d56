"""Device and pinned allocations, all of them host memory."""

import bisect
import ctypes
from typing import NamedTuple

import numpy as np

CAPACITY = 8 << 30
ALIGNMENT = 256  # what cudaMalloc guarantees


class Allocation(NamedTuple):
    address: int
    size: int
    pinned: bool
    storage: np.ndarray


_allocations: dict[int, Allocation] = {}
_addresses: list[int] = []  # sorted


def allocate(size: int, pinned: bool) -> int:
    storage = np.empty(size + ALIGNMENT, np.uint8)
    address = storage.ctypes.data + -storage.ctypes.data % ALIGNMENT
    ctypes.memset(address, 0xFF, size)  # NaN or -1, so that a read before any write shows
    _allocations[address] = Allocation(address, size, pinned, storage)
    bisect.insort(_addresses, address)
    return address


def release(address: int) -> None:
    _addresses.remove(address)
    del _allocations[address]


def find(address: int) -> Allocation | None:
    """The allocation that holds `address`, or None for pageable and freed memory."""
    if index := bisect.bisect_right(_addresses, address):
        allocation = _allocations[_addresses[index - 1]]
        if address < allocation.address + allocation.size:
            return allocation
    return None


def is_allocated(address: int, size: int) -> bool:
    allocation = find(address)
    return allocation is not None and address + size <= allocation.address + allocation.size


def available() -> int:
    return CAPACITY - sum(each.size for each in list(_allocations.values()) if not each.pinned)
