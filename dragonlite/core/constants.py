"""Tells cheaply whether any of a program's constant inputs, such as weights, has changed."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence

from dragonlite.core.memory import expiry
from dragonlite.core.storage import Storage

_KNOWN_VERSION = operator.attrgetter("memory.known_version")


class _Snapshots(list[Storage]):
    """A list to which there can be a weak reference."""


class Constants:
    """The inputs that seldom change between calls, such as a deployed net's weights.

    One object stands for one version of each. So whatever is derived from them may be kept for as
    long as `current` gives the same object, and a pass asks each weight only once.
    """

    def __init__(self, storages: Sequence[Storage] = (), versions: Sequence[int | None] = ()):
        self._storages, self.versions = storages, list(versions)
        self.memories = [storage.for_reading() for storage in storages]
        self.shapes = tuple([storage.shape for storage in storages])
        self._snapshots: weakref.ref[_Snapshots] | None = None
        #: The sequence that was last found unchanged, and `expiry.latest` at that time.
        self._confirmed: tuple[object, int] = None, -1

    def current(self, storages: Sequence[Storage]) -> Constants:
        """This object if it still stands for the values of `storages`; otherwise a new one.

        Given the same sequence again, which must not have changed, it seldom looks at any.
        """
        latest = expiry.latest
        if storages is self._confirmed[0] and latest == self._confirmed[1]:
            return self
        if list(map(_KNOWN_VERSION, storages)) == self.versions:
            self._confirmed = storages, latest
            return self
        versions = [storage.for_reading().version for storage in storages]
        return self if versions == self.versions else Constants(storages, versions)

    def snapshots(self) -> Sequence[Storage]:
        """A snapshot of each constant. Call it only while this object is `current`.

        It is quick while the last result is still held.
        """
        if (snapshots := self._snapshots() if self._snapshots else None) is None:
            snapshots = _Snapshots(storage.snapshot() for storage in self._storages)
            self._snapshots = weakref.ref(snapshots)
        return snapshots
