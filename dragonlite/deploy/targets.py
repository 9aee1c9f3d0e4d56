"""The systems and processors that `dragonlite compile` writes objects for."""

from __future__ import annotations

import re
import sys
from collections.abc import Container
from typing import NamedTuple

from dragonlite.backends.cpu.codegen.llvm import CodeTarget, host
from dragonlite.errors import ArgumentError

# What each level of x86-64 adds to the one before: LLVM's name for a feature, and where CPUID
# reports it, as a bit of one of the words that the C runtime reads. The last word is XCR0, which
# says whether the system saves the wider registers.
_WORDS = _LEAF_1_ECX, _LEAF_7_EBX, _LEAF_7_ECX, _LEAF_7_1_EAX, _EXTENDED_ECX, _XCR0 = range(6)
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
# What a processor may have besides, for a narrow precision. On Arm, the runtime sets those bits.
_PRECISIONS = {"vnni": "int8", "dotprod": "int8", "bf16": "bfloat16"}
_EXTENSIONS: dict[str, dict[str, tuple[str, tuple[int, int]]]] = {
    "x86-64-v3": {"vnni": ("avxvnni", (_LEAF_7_1_EAX, 4))},
    "x86-64-v4": {
        "vnni": ("avx512vnni", (_LEAF_7_ECX, 11)),
        "bf16": ("avx512bf16", (_LEAF_7_1_EAX, 5)),
    },
    _ARM: {"dotprod": ("dotprod", (0, 0)), "bf16": ("bf16", (0, 1))},
}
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
    extensions: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "-".join([self.system, self.processor, *self.extensions])

    def for_precisions(self, precisions: Container[str]) -> Target:
        """This target without the extensions that `precisions` do not use.

        More processors can then run the code.
        """
        used = tuple(x for x in self.extensions if _PRECISIONS[x] in precisions)
        return self._replace(extensions=used)

    @property
    def _features(self) -> dict[str, list[tuple[int, int]]]:
        levels = [] if self.processor == _ARM else [x for x in _LEVELS if x <= self.processor]
        found = {name: bits for level in levels for name, bits in _LEVELS[level].items()}
        added = (_EXTENSIONS[self.processor][x] for x in self.extensions)
        return found | {name: [place] for name, place in added}

    @property
    def code_target(self) -> CodeTarget:
        features, system = [f"+{name}" for name in self._features], _SYSTEMS[self.system]
        if self.processor == _ARM:
            return CodeTarget(f"aarch64-{system}", "generic", ",".join(["+neon", *features]))
        return CodeTarget(f"x86_64-{system}", "x86-64", ",".join(features))

    @property
    def cpuid_masks(self) -> list[int]:
        """The bits that a processor must have in each CPUID word that the runtime reads."""
        needed = [place for places in self._features.values() for place in places]
        return [sum(1 << bit for word, bit in needed if word == number) for number in _WORDS]


def own_target() -> Target:
    system = {"darwin": "macos", "win32": "windows"}.get(sys.platform, "linux")
    processor = _ARM
    if host().triple.startswith("x86_64"):
        processor, *others = _LEVELS
        fitting = (x for x in others if all(map(host().has, Target(system, x)._features)))
        processor = max(fitting, default=processor)
    offered = _EXTENSIONS.get(processor, {})
    extensions = tuple(x for x, (feature, _) in offered.items() if host().has(feature))
    return Target(system, processor, host().cpu, extensions)


def target_named(name: str) -> Target:
    """The target with a name such as "macos-arm64". What it leaves out is this machine's."""
    words = re.findall(r"x86-64(?:-v\d)?|[^-]+", name.lower().replace("_", "-"))
    found = {_SYNONYMS.get(word, word) for word in words} - {""}
    if "windows" in found and ("mingw" in found or "gnu" in words):
        found = found - {"windows"} | {"mingw"}
    systems, processors = found & _SYSTEMS.keys(), found & {*_LEVELS, _ARM}
    own, extensions = own_target(), found - systems - processors
    processor = min(processors, default=own.processor)
    offered = _EXTENSIONS.get(processor, {})
    if extensions - offered.keys() or len(systems) > 1 or len(processors) > 1:
        raise ArgumentError(
            f"there is no target {name!r}",
            fix=f"give a system ({', '.join(_SYSTEMS)}), a processor ({', '.join(_LEVELS)} or "
            f"{_ARM}), or both, as in windows-x86-64-v3"
            + (f"; {processor} may be followed by {' or '.join(offered)}" if offered else ""),
        )
    if not found:
        return own
    added = tuple(sorted(extensions)) if processors or extensions else own.extensions
    return Target(min(systems, default=own.system), processor, extensions=added)
