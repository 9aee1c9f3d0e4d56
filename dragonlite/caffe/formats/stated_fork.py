"""The name of the fork that the user has asked for.

It is apart from `dialects`, so that loading a cached net does not import the index of forks.
"""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from contextvars import ContextVar

from dragonlite.graph.scopes import setting

_stated: ContextVar[str | None] = ContextVar("fork", default=None)


def fork_scope(name: str | None) -> AbstractContextManager[object]:
    """Read the block's nets as this fork's. None leaves the choice as it is."""
    return setting(_stated, _stated.get() if name is None else name)


def stated_fork() -> str | None:
    """The scope's fork, or else DRAGONLITE_FORK's."""
    name = _stated.get()
    return os.environ.get("DRAGONLITE_FORK") or None if name is None else name
