"""The systems and processors that `dragonlite compile` writes objects for."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

from dragonlite.backends.cpu.codegen.llvm import CodeTarget, host
from dragonlite.errors import ArgumentError

# What each level of x86-64 adds to the one before: LLVM's name for a feature, and where CPUID
# reports it, as a bit of one of the words that the C runtime reads. The last word is XCR0, which
# says whether the system saves the wider registers.
_LEAF_1_ECX, _LEAF_7_EBX, _EXTENDED_ECX, _XCR0 = range(4)
_LEVELS: dict[str, dict[str, list[tuple[int, int]]]] = {
    "x86-64": {"sse2": []},
    "x86-64-v2": {
        "sse3": [(_LEAF_1_ECX, 0)],
        "ssse3": [(_LEAF_1_ECX, 9)],
        "sse4.1": [(_LEAF_1_ECX, 19)],
        "sse4.2": [(_LEAF_1_ECX, 20)],
        "popcnt": [(_LEAF_1_ECX, 23)],
    },
    "x86-64-v3": {
        "fma": [(_LEAF_1_ECX, 12)],
        "movbe": [(_LEAF_1_ECX, 22)],
        "avx": [(_LEAF_1_ECX, 28), (_XCR0, 1), (_XCR0, 2)],
        "f16c": [(_LEAF_1_ECX, 29)],
        "bmi": [(_LEAF_7_EBX, 3)],
        "avx2": [(_LEAF_7_EBX, 5)],
        "bmi2": [(_LEAF_7_EBX, 8)],
        "lzcnt": [(_EXTENDED_ECX, 5)],
    },
    "x86-64-v4": {
        "avx512f": [(_LEAF_7_EBX, 16), (_XCR0, 5), (_XCR0, 6), (_XCR0, 7)],
        "avx512dq": [(_LEAF_7_EBX, 17)],
        "avx512cd": [(_LEAF_7_EBX, 28)],
        "avx512bw": [(_LEAF_7_EBX, 30)],
        "avx512vl": [(_LEAF_7_EBX, 31)],
    },
}
_ARM = "arm64"
_SYSTEMS = {
    "linux": "unknown-linux-gnu",
    "macos": "apple-macosx11.0",
    "windows": "pc-windows-msvc",
    "mingw": "w64-windows-gnu",
}
# The other words that compilers use, so that a triple such as aarch64-linux-gnu is understood.
_SYNONYMS = {
    **dict.fromkeys(["aarch64", "arm"], _ARM),
    **dict.fromkeys(["darwin", "apple", "mac", "macosx"], "macos"),
    **dict.fromkeys(["win", "win64", "msvc"], "windows"),
    **dict.fromkeys(["mingw32", "w64"], "mingw"),
    **dict.fromkeys(["amd64", "x64", "sse2", "x86-64-v1"], "x86-64"),
    "avx2": "x86-64-v3",
    "avx512": "x86-64-v4",
    **dict.fromkeys(["unknown", "pc", "gnu", "musl", "native"], ""),
}


class Target(NamedTuple):
    system: str
    processor: str
    #: The processor whose timings are to guide the order of instructions.
    tuned_for: str = "generic"

    def __str__(self) -> str:
        return f"{self.system}-{self.processor}"

    @property
    def _features(self) -> dict[str, list[tuple[int, int]]]:
        levels = [] if self.processor == _ARM else [x for x in _LEVELS if x <= self.processor]
        return {name: bits for level in levels for name, bits in _LEVELS[level].items()}

    @property
    def code_target(self) -> CodeTarget:
        if self.processor == _ARM:
            return CodeTarget(f"aarch64-{_SYSTEMS[self.system]}", "generic", "+neon")
        features = ",".join(f"+{name}" for name in self._features)
        return CodeTarget(f"x86_64-{_SYSTEMS[self.system]}", "x86-64", features)

    @property
    def cpuid_masks(self) -> list[int]:
        """The bits that a processor must have in each word. Every 64-bit Arm has all we use."""
        needed = [place for places in self._features.values() for place in places]
        return [sum(1 << bit for word, bit in needed if word == number) for number in range(4)]


def own_target() -> Target:
    system = {"darwin": "macos", "win32": "windows"}.get(sys.platform, "linux")
    if not host().triple.startswith("x86_64"):
        return Target(system, _ARM, host().cpu)
    targets = [Target(system, level, host().cpu) for level in _LEVELS]
    return [x for x in targets if x is targets[0] or all(map(host().has, x._features))][-1]


def target_named(name: str) -> Target:
    """Such as "x86-64-v3" or "macos-arm64". What the name leaves out is as on this machine."""
    words = re.findall(r"x86-64(?:-v\d)?|[^-]+", name.lower().replace("_", "-"))
    found = {_SYNONYMS.get(word, word) for word in words} - {""}
    if "windows" in found and ("mingw" in found or "gnu" in words):
        found = found - {"windows"} | {"mingw"}
    systems, processors = found & _SYSTEMS.keys(), found & {*_LEVELS, _ARM}
    if found - systems - processors or len(systems) > 1 or len(processors) > 1:
        raise ArgumentError(
            f"there is no target {name!r}",
            fix=f"give a system ({', '.join(_SYSTEMS)}), a processor ({', '.join(_LEVELS)} or "
            f"{_ARM}), or both, as in windows-x86-64-v3",
        )
    own = own_target()
    if not found:
        return own
    return Target(min(systems, default=own.system), min(processors, default=own.processor))
