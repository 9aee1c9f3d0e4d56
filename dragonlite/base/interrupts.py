"""Work that must not be left half done, whatever a signal's handler raises."""

from __future__ import annotations

import _thread
from collections.abc import Callable

# An action that fails this often has a fault of its own: nobody presses Ctrl-C so fast.
_MOST_TRIES = 5


def to_the_end(action: Callable[[], object]) -> None:
    """Call `action`, which is safe to repeat, until it returns. Then raise what interrupted it."""
    interrupts: list[BaseException] = []
    while len(interrupts) < _MOST_TRIES:
        try:
            action()
            break
        except BaseException as interrupt:
            interrupts.append(interrupt)
    if interrupts:
        raise interrupts[0]


def uninterrupted(action: Callable[[], object]) -> None:
    """Call `action` exactly once, to its end. Then raise whatever interrupted the wait.

    It runs in another thread, since signal handlers run only in the main one.
    """
    turn = _thread.allocate_lock()
    outcome: list[BaseException | None] = []

    def once(finished: _thread.LockType) -> None:
        with turn:
            try:
                if not outcome:
                    action()
                    outcome.append(None)
            except BaseException as error:
                outcome.append(error)
        finished.release()

    def wait() -> None:
        finished = _thread.allocate_lock()
        finished.acquire()
        _thread.start_new_thread(once, (finished,))  # `Thread.start` could be cut short
        finished.acquire()

    to_the_end(wait)
    if outcome[0]:
        raise outcome[0]
