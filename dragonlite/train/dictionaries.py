"""Vocabularies and other tables that training scripts keep."""

from __future__ import annotations

import ast
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from dragonlite.base.files import StrPath, decode_text, read_bytes
from dragonlite.errors import FormatError, Origin

_K = TypeVar("_K")
_V = TypeVar("_V")


def invert_dict(x: Mapping[_K, _V]) -> dict[_V, _K]:
    """`x` with keys and values swapped. Where values are equal, the last key wins."""
    return {value: key for key, value in x.items()}


def load_dict(path: StrPath) -> dict[Any, Any]:
    """The Python dict literal in a file. Nothing in the file is run."""
    text = decode_text(read_bytes(path, "dictionary"))
    line = value = None
    try:
        value = ast.literal_eval(text)
    except SyntaxError as error:
        line = error.lineno
    except (ValueError, TypeError, MemoryError, RecursionError):
        pass
    if not isinstance(value, dict):
        raise FormatError(
            "the file is not a dict literal",
            origin=Origin(os.fspath(path), line),
            fix="write plain values only, as in {'a': 0, 'b': 1}",
        )
    return value
