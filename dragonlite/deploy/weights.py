"""The weights file of a compiled net: its constants, and its weights in the kernels' own layout.

The file is a header of 64 bytes, and then the content. The header has the signature, and then as
little-endian 64-bit numbers the version, the content's size and its checksum.
"""

from __future__ import annotations

import struct

import numpy as np

from dragonlite.core.memory import ALIGNMENT, Memory, aligned

VERSION = 1
_SIGNATURE = b"DragonLite wghts"
_CHECKED_AT_ONCE = 1 << 16


class Weights:
    def __init__(self) -> None:
        self._content = bytearray()
        self._places: dict[Memory, int] = {}

    def place(self, memory: Memory) -> int:
        """Where these bytes are in the content. The first call appends them."""
        if memory not in self._places:
            self._places[memory] = len(self._content)
            self._content += memory.host(write=False)[: aligned(max(memory.nbytes, 1))].data
        return self._places[memory]

    def identity(self) -> tuple[int, int]:
        """The content's size and checksum, by which an object recognises its weights file."""
        words, total = np.frombuffer(self._content, "<u8"), 0
        for start in range(0, len(words), _CHECKED_AT_ONCE):
            some = words[start : start + _CHECKED_AT_ONCE]
            odd = np.arange(2 * start + 1, 2 * (start + len(some)), 2, dtype=np.uint64)
            total += int(((some ^ (some >> np.uint64(29))) * odd).sum())
        return len(self._content), total % 2**64

    def pieces(self) -> list[bytes | bytearray]:
        header = _SIGNATURE + struct.pack("<3Q", VERSION, *self.identity())
        return [header.ljust(ALIGNMENT, b"\0"), self._content]
