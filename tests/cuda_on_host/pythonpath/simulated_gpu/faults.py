"""Faults: raised in the process that caused them, and logged so that `run` fails regardless."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

LOG_VARIABLE = "CUDA_ON_HOST_FAULTS"

_unraised: list["Fault"] = []
_expected: list[list[str]] = []


class Fault(RuntimeError):
    """A misuse of CUDA that a real GPU might not report."""


def report(message: str) -> Fault:
    """Logs a fault, and returns it for the caller to raise or defer."""
    if _expected:
        _expected[-1].append(message)
    elif log := os.environ.get(LOG_VARIABLE):
        test = os.environ.get("PYTEST_CURRENT_TEST")
        with open(log, "a") as file:
            file.write(f"{message} [{test}]\n" if test else f"{message}\n")
    return Fault(message)


def defer(fault: Fault) -> None:
    """Keeps a fault of queued work for the next wait, which is where CUDA reports errors."""
    _unraised.append(fault)


def raise_deferred() -> None:
    if _unraised:
        first = _unraised[0]
        _unraised.clear()
        raise first


@contextmanager
def expected() -> Iterator[list[str]]:
    """For tests that provoke faults: collects them in a list instead of failing the run."""
    _expected.append([])
    try:
        yield _expected[-1]
    except Fault:
        if not _expected[-1]:
            raise  # it was caused before this block
    finally:
        _expected.pop()
