"""What is taken from OpenCV where it is installed: names that we lack, and its error class."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from dragonlite.core.memory import Array
from dragonlite.errors import Error, UnknownAttributeError

_P = ParamSpec("_P")
_T = TypeVar("_T")

#: What `cv2.dnn` had under the names that `patch` replaced.
originals: dict[str, Any] = {}


def loaded() -> Any:
    """`cv2` if the program has imported it, or None. Importing it takes a while."""
    return sys.modules.get("cv2")


def unwrapped(value: Any) -> Any:
    """The array in a `cv2.UMat`, or any other value unchanged."""
    return value.get() if type(value).__name__ == "UMat" else value


def into(given: object, result: Array) -> Array:
    """`result`, in an array that the caller has offered for it, if that fits."""
    if isinstance(given, np.ndarray) and (given.shape, given.dtype) == (result.shape, result.dtype):
        given[...] = result
        return given
    return result


def borrow(name: str) -> Any:
    """OpenCV's own `cv2.dnn.<name>`, even if `patch` has replaced it."""
    if name.startswith("_"):  # tools probe modules for these
        raise AttributeError(f"module 'dragonlite.dnn' has no attribute {name!r}")
    try:
        module = importlib.import_module("cv2.dnn")
    except ImportError as error:
        message = f"dragonlite.dnn has no {name}, and OpenCV cannot be imported ({error})"
        raise UnknownAttributeError(message, fix="pip install opencv-python-headless") from None
    if not hasattr(module, name):
        raise UnknownAttributeError(f"neither dragonlite.dnn nor this cv2.dnn has {name}")
    return originals.get(name) or getattr(module, name)


@functools.cache
def _joined(ours: type[Error], theirs: type[Exception]) -> Any:
    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__})


def public(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorate a public function, so that `except cv2.error` catches the errors that it raises."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        except Error as error:
            theirs = getattr(loaded(), "error", None)
            if theirs is None or isinstance(error, theirs):
                raise
            ours: type = type(error)
            both = _joined(ours, theirs)(error.message)
            vars(both).update(vars(error), err=error.message, msg=str(error))
            raise both.with_traceback(error.__traceback__) from error.__cause__

    return call
