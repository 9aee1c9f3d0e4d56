"""The errors that a user can cause, and where in the user's files they arose.

Each is an `Error` and also the built-in exception that pycaffe or NumPy raises in its place.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

#: The start of the name of each of DragonLite's own files.
PACKAGE = os.path.dirname(__file__) + os.sep


@dataclass(frozen=True)
class Origin:
    """A place in a prototxt or a Python script."""

    file: str | None = None
    line: int | None = None
    layer: str | None = None
    layer_type: str | None = None

    def __str__(self) -> str:
        parts = []
        if self.file is not None:
            parts.append(self.file if self.line is None else f"{self.file}:{self.line}")
        if self.layer is not None:
            kind = f" ({self.layer_type})" if self.layer_type else ""
            parts.append(f"layer {self.layer!r}{kind}")
        return printable(": ".join(parts))


class Error(Exception):
    """Base of every error that a user can cause: where, what, and how to fix it.

    A `fix` that takes a search to find is given as a function, so a caught error costs nothing.
    """

    def __init__(
        self,
        message: str,
        *,
        origin: Origin | None = None,
        fix: str | Callable[[], str | None] | None = None,
    ):
        super().__init__(message)
        self.message = message
        self.origin = origin
        self._fix = fix

    @property
    def fix(self) -> str | None:
        if callable(self._fix):
            self._fix = self._fix()
        return self._fix

    @fix.setter
    def fix(self, fix: str | None) -> None:
        self._fix = fix

    def __reduce__(self) -> str | tuple[Any, ...]:
        self._fix = self.fix  # pickle cannot take the function
        return super().__reduce__()

    def __str__(self) -> str:
        place = str(self.origin) if self.origin else ""
        text = f"{place}: {self.message}" if place else self.message
        return f"{text}\n  fix: {self.fix}" if self.fix else text


class GraphError(Error, ValueError):
    """A graph is built or called wrongly."""


class ShapeError(Error, ValueError):
    """Shapes do not fit together."""


class LimitError(ShapeError, RuntimeError, MemoryError):
    """Something exceeds a stated limit, or the memory there is."""


class DTypeError(Error, TypeError):
    """A value has a type that the operation cannot take."""


class UnknownNameError(Error, KeyError):
    """No tensor, blob or layer has this name."""


class UnknownAttributeError(Error, AttributeError):
    """No message or field of the schema has this name."""


class ReadOnlyError(Error, AttributeError, TypeError):
    """An attribute or an item cannot be assigned."""


class ArgumentError(Error, ValueError):
    """An argument has a value that the call or the command cannot take."""


class BadIndexError(Error, IndexError):
    """A label or another index in the user's data is out of range."""


class NonFiniteError(Error, FloatingPointError):
    """A training loss or a gradient is NaN or infinite."""


class DeviceError(Error, RuntimeError):
    """A device is missing, or cannot run what was asked of it."""


class NetError(Error, RuntimeError):
    """A net or solver definition is wrong, or is used wrongly."""


class FormatError(Error, RuntimeError, ValueError):
    """A file is not in the format it should be in."""


class FileError(Error, OSError, RuntimeError):
    """A file cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file does not exist."""


class ExportError(Error, NotImplementedError):
    """ONNX or compiled code cannot express a graph, or gives other results for it."""


class UnsupportedError(Error, NotImplementedError):
    """An imported model has an operator, a setting or a type that we lack."""


class FallbackWarning(UserWarning):
    """Something other than what was asked for will run."""


_warnings_given = 0


def warnings_given() -> int:
    """How many warnings `caution` has given in this process.

    The cache compares counts and does not keep work that warned, so that it warns each time.
    """
    return _warnings_given


def caution(text: str) -> None:
    """Warn at the user's own line. Python shows a warning once for each line that causes it."""
    global _warnings_given
    _warnings_given += 1
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)


def warn(problem: str, fix: str) -> None:
    """`caution`, with a line that says how to fix the problem."""
    caution(f"{problem}\n  fix: {fix}")


def fall_back(problem: str, instead: str, fix: str) -> None:
    """Warn that `instead` will happen, or raise if DRAGONLITE_STRICT forbids fallbacks."""
    if os.environ.get("DRAGONLITE_STRICT", "0") not in ("", "0"):
        raise DeviceError(f"{problem}, and DRAGONLITE_STRICT forbids a fallback", fix=fix)
    warnings.warn(f"{problem}; {instead}", FallbackWarning, stacklevel=3)


@contextmanager
def blaming(origin: Origin | None) -> Iterator[None]:
    """Give `origin` to any `Error` that leaves the block without one."""
    try:
        yield
    except Error as error:
        error.origin = error.origin or origin
        raise
    except MemoryError as error:
        message = f"there is not enough memory: {error}".removesuffix(": ")
        raise LimitError(message, origin=origin, fix="look for a size that is too large") from None


def printable(name: str) -> str:
    """`name` with control characters escaped, so it cannot forge a log line or drive a terminal."""
    if name.isprintable():
        return name
    return "".join(
        char if char.isprintable() or char == "\t" else repr(char)[1:-1] for char in name
    )


def did_you_mean(name: str, choices: Iterable[str]) -> str | None:
    """A remedy naming the closest of `choices`, if one is close."""
    import difflib

    by_folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f"did you mean {by_folded[close[0]]!r}?" if close else None
