"""Checkpoints: all that a scripted run needs to go on as if it had never stopped."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dragonlite.base.files import StrPath
from dragonlite.base.interrupts import to_the_end
from dragonlite.core.archive import CHECKPOINT, read_archive, reading, write_archive
from dragonlite.core.memory import Array
from dragonlite.errors import ArgumentError, DTypeError, FormatError, blaming
from dragonlite.graph.scopes import current_origin
from dragonlite.graph.seeds import random_state, set_random_state


def _state_of(part: Any) -> Any:
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    if isinstance(part, type) or not (
        hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
    ):
        raise DTypeError(
            f"a checkpoint cannot hold a {type(part).__name__}, which has no state_dict",
            fix=(
                "give models, updaters, schedules, batchers and "
                "generators; and other values by keyword"
            ),
        )
    return part.state_dict()


def _set_state(part: Any, state: Any) -> None:
    if isinstance(part, np.random.Generator):
        part.bit_generator.state = state
    else:
        part.load_state_dict(state)


def _encoded(value: Any, arrays: list[Array], where: str) -> Any:
    """`value` for JSON. Its arrays go to the list, and an object with one key stands for a type."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        arrays.append(
            np.frombuffer(np.asarray(value, value.dtype.newbyteorder("<")).tobytes(), np.uint8)
        )
        return {
            "array" if isinstance(value, np.ndarray) else "scalar": [
                len(arrays) - 1,
                value.dtype.name,
                value.shape,
            ]
        }
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [_encoded(item, arrays, where) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        return {"dict": [_encoded(list(pair), arrays, where) for pair in value.items()]}
    raise DTypeError(
        f"{where} holds a {type(value).__name__}, and a checkpoint holds only data",
        fix="use numbers, text, None and NumPy arrays, in lists, tuples and dicts",
    )


def _decoded(tagged: dict[str, Any], arrays: Sequence[Array]) -> Any:
    ((kind, content),) = tagged.items()
    if kind in ("array", "scalar"):
        number, dtype, shape = content
        array = (
            np.frombuffer(arrays[number], np.dtype(dtype).newbyteorder("<")).reshape(shape).copy()
        )
        return array if kind == "array" else array[()]
    return {"tuple": tuple, "dict": dict}[kind](content)


def save_checkpoint(path: StrPath, /, *parts: Any, **values: Any) -> None:
    """Write the state of `parts` and of all random streams, and your own `values`.

    A part is a model, an updater, a schedule, a batcher, a NumPy generator, or anything with
    `state_dict` and `load_state_dict`. The file replaces an older one only once it is whole.
    """
    arrays: list[Array] = []
    with blaming(current_origin()):
        states = [
            [type(x).__name__, _encoded(_state_of(x), arrays, f"the {type(x).__name__}")]
            for x in parts
        ]
        own = [[name, _encoded(value, arrays, repr(name))] for name, value in values.items()]
        text = json.dumps([states, own, _encoded(random_state(), arrays, "")])
        tensors = [("", array) for array in (*arrays, np.frombuffer(text.encode(), np.uint8))]
        write_archive(path, CHECKPOINT, CHECKPOINT.message(), tensors)


def load_checkpoint(path: StrPath, /, *parts: Any) -> dict[str, Any]:
    """Give the same kinds of `parts`, in the same order, their saved states: all or none.

    Returns your own values. With no parts it only does that, and leaves the random streams alone.
    """
    with blaming(current_origin()):
        archive = read_archive(path, CHECKPOINT)
        with reading(path, CHECKPOINT):
            try:
                *arrays, text = archive.values
                states, own, streams = json.loads(
                    bytes(text), object_hook=lambda x: _decoded(x, arrays)
                )
            except (ValueError, TypeError, LookupError, RecursionError):
                raise FormatError("its list of contents cannot be read") from None
        saved, given = [kind for kind, _ in states], [type(x).__name__ for x in parts]
        if parts and saved != given:
            raise ArgumentError(
                f"{os.fspath(path)!r} holds ({', '.join(saved)}), not ({', '.join(given)})",
                fix="give what save_checkpoint was given, in the same order",
            )
        before = list(map(_state_of, parts))
        try:
            for part, (_, state) in zip(parts, states, strict=False):
                _set_state(part, state)
        except BaseException:
            to_the_end(lambda: list(map(_set_state, parts, before)))
            raise
    if parts:
        set_random_state(streams)
    return dict(own)
