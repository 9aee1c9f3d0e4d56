"""What Linux's control groups, in versions 1 and 2, allow this process."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def memory_limits(root: Path) -> Iterator[int]:
    for folder in _folders(root, "memory"):
        text = text_of(folder / "memory.max") or text_of(folder / "memory.limit_in_bytes")
        if text.strip().isdecimal():
            yield int(text)


def core_quotas(root: Path) -> Iterator[float]:
    for folder in _folders(root, "cpu"):
        old = (text_of(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        text = text_of(folder / "cpu.max") or " ".join(old)
        if match := re.fullmatch(r"([0-9]+)\s+([1-9][0-9]*)\s*", text):
            yield int(match[1]) / int(match[2])


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control groups, and of all their parents."""
    groups = re.findall(r"(?m)^[0-9]+:([^:]*):/(.*)$", text_of(root / "proc/self/cgroup"))
    for controllers, group in groups:
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / x for x in (PurePosixPath(group), *PurePosixPath(group).parents))


def text_of(path: Path, most: int = -1) -> str:
    """The `most` first characters of a system file, or "" if it cannot be read."""
    try:
        with open(path, errors="replace") as file:
            return file.read(most)
    except OSError:
        return ""
