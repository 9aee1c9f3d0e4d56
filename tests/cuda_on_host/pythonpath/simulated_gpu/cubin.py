"""Reads from NVRTC's output which kernels a module has, and their launch bounds."""

import math
import struct

MAX_THREADS_PER_BLOCK = 1024

_SIZED_FORMAT = 4  # an attribute followed by its data, as opposed to one held in its header
_MAX_THREADS_ATTRIBUTE = 5


def thread_limits(cubin: bytes) -> dict[str, int]:
    """The largest block that each kernel may be launched with."""
    sections = _sections(cubin)
    prefix = ".nv.constant0."  # the parameter bank, which __device__ functions lack
    kernels = [name.removeprefix(prefix) for name in sections if name.startswith(prefix)]
    return {kernel: _thread_limit(sections[f".nv.info.{kernel}"]) for kernel in kernels}


def _sections(elf: bytes) -> dict[str, bytes]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_size, count, names_index = struct.unpack_from("<3H", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * entry_size) for i in range(count)]
    names = headers[names_index][1]
    return {
        elf[names + name : elf.index(0, names + name)].decode(): elf[offset : offset + size]
        for name, offset, size in headers
    }


def _thread_limit(attributes: bytes) -> int:
    position = 0
    while position < len(attributes):
        form, attribute, size = struct.unpack_from("<BBH", attributes, position)
        position += 4
        if attribute == _MAX_THREADS_ATTRIBUTE:
            return math.prod(struct.unpack_from("<3I", attributes, position))
        if form == _SIZED_FORMAT:
            position += size
    return MAX_THREADS_PER_BLOCK
