"""Joins the ELF objects that LLVM emits into `Code`, which then loads without LLVM.

Loading LLVM takes longer than a small net's first pass. Kernels are position-independent and have
no variables, so all that is left to do is to point instructions at constants and at the C library.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from dragonlite.backends.cpu.run.code import Code

_X86_64, _AARCH64 = 62, 183
_PROGBITS, _SYMTAB, _RELA = 1, 2, 4
_LOADED = 2  # SHF_ALLOC
_FUNCTION = 2  # STT_FUNC

# Each jumps to the address that is stored in the eight bytes after it.
_JUMPS = {
    _X86_64: bytes.fromhex("ff25 02000000 cccc"),  # jmp [rip + 2]
    _AARCH64: bytes.fromhex("50000058 00021fd6"),  # ldr x16, 8; br x16
}

# Relocations, by their numbers in each processor's ELF supplement.
_X86_RELATIVE = (2, 4)  # PC32, PLT32
_ARM_BRANCHES = (282, 283)  # JUMP26, CALL26
_ARM_PAGE = 275  # ADR_PREL_PG_HI21
# ADD_ABS_LO12_NC and the LDST*_ABS_LO12_NC, each with the log of the size that it counts in.
_ARM_WITHIN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def link(objects: Sequence[bytes]) -> tuple[Code, list[dict[str, int]]]:
    """The code of all `objects`, and for each of them, where its functions start."""
    linker = _Linker()
    functions = list(map(linker.add, objects))
    return Code(bytes(linker.content), linker.imports), functions


class _Linker:
    def __init__(self) -> None:
        self.content = bytearray()
        self.imports: dict[str, int] = {}

    def _append(self, content: bytes, alignment: int) -> int:
        self.content += bytes(-len(self.content) % max(alignment, 1)) + content
        return len(self.content) - len(content)

    def add(self, elf: bytes) -> dict[str, int]:
        (machine,) = struct.unpack_from("<H", elf, 18)
        table, width, count = struct.unpack_from("<Q10xHH", elf, 40)
        rows = struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + width * count])
        sections = list(map(_Section._make, rows))
        contents = [elf[x.offset : x.offset + x.size] for x in sections]
        starts = {
            number: self._append(contents[number], section.alignment)
            for number, section in enumerate(sections)
            if section.kind == _PROGBITS and section.flags & _LOADED
        }

        (symbols,) = (number for number, x in enumerate(sections) if x.kind == _SYMTAB)
        names, places, functions = contents[sections[symbols].link], [], {}
        for at, info, section, value in struct.iter_unpack("<IBxHQ8x", contents[symbols]):
            name = names[at : names.index(b"\0", at)].decode()
            if name and not section:
                places.append(self._jump_to(name, machine))
                continue
            places.append(starts.get(section, 0) + value)
            if info & 15 == _FUNCTION:
                functions[name] = places[-1]

        for section, content in zip(sections, contents, strict=True):
            if section.kind == _RELA and section.info in starts:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content):
                    self._relocate(kind, starts[section.info] + offset, places[symbol] + addend)
        return functions

    def _jump_to(self, name: str, machine: int) -> int:
        """The place of a jump to this function of the C library."""
        jump = _JUMPS[machine]
        if name not in self.imports:
            self.imports[name] = self._append(jump + bytes(8), 16) + len(jump)
        return self.imports[name] - len(jump)

    def _relocate(self, kind: int, place: int, target: int) -> None:
        """Make the instruction at `place` refer to `target`. LLVM has left zeros for the bits."""
        if kind in _X86_RELATIVE:
            bits = (target - place) % 2**32
        elif kind in _ARM_BRANCHES:
            bits = ((target - place) >> 2) % 2**26
        elif kind == _ARM_PAGE:
            pages = ((target >> 12) - (place >> 12)) % 2**21
            bits = (pages & 3) << 29 | (pages >> 2) << 5
        else:
            bits = (target % 4096 >> _ARM_WITHIN_PAGE[kind]) << 10
        (word,) = struct.unpack_from("<I", self.content, place)
        struct.pack_into("<I", self.content, place, word | bits)
