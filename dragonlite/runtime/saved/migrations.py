"""Bringing the nodes of an older file up to this release's format.

A new operator, or a new field with a default, needs nothing here. To rename or remove either,
raise `archive.FUNCTION.version`, and add to `MIGRATIONS` what rewrites a node of the old version.
"""

from __future__ import annotations

from collections.abc import Callable

from dragonlite.core.archive import FUNCTION
from dragonlite.proto import Message

#: For each old version, a function that changes a NodeDef, in place, into one of the next version.
MIGRATIONS: dict[int, Callable[[Message], None]] = {}


def migrate(node: Message, version: int) -> None:
    for old in range(version, FUNCTION.version):
        MIGRATIONS[old](node)
