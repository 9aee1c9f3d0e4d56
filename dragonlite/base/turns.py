"""Locks that make threads take turns, and that a forked child does not inherit."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from dragonlite.errors import warn

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Turn:
    """A reentrant lock that is replaced in a forked child.

    It is used as `with turn.lock:`, which runs no Python code that Ctrl-C could cut short. The lock
    is reentrant, so a thread that is interrupted as it leaves can still run again.
    """

    def __init__(self) -> None:
        self.renew()
        _turns.add(self)

    def renew(self) -> None:
        self.lock = threading.RLock()


class WatchedTurn(Turn):
    """The lock of an object that is meant for one thread. It warns once if two contend."""

    def __init__(self, what: str, fix: str):
        super().__init__()
        self._what, self._fix = what, fix
        #: Whether two threads have met.
        self.shared = False

    def renew(self) -> None:
        super().renew()
        self._holder: int | None = None

    def run(self, action: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        thread, holder = threading.get_ident(), self._holder
        if holder == thread:
            return action(*args, **kwargs)
        if holder is not None:
            self.note_sharing()
        with self.lock:
            try:
                self._holder = thread
                return action(*args, **kwargs)
            finally:
                self._holder = None

    def note_sharing(self) -> None:
        if not self.shared:
            self.shared = True
            warn(f"several threads use one {self._what} at once, so they take turns", self._fix)


_turns: weakref.WeakSet[Turn] = weakref.WeakSet()


def around_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def _renew_all() -> None:
    """Replace every lock in a forked child, which lacks the threads that would release them."""
    for turn in _turns:
        turn.renew()


around_fork(after_in_child=_renew_all)
