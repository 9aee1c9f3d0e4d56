"""A model's state as arrays, by keys such as `layer1.0.bn1.running_mean`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dragonlite.base.interrupts import to_the_end
from dragonlite.core.arrays import as_array
from dragonlite.core.memory import Array
from dragonlite.errors import ArgumentError, DTypeError, ShapeError
from dragonlite.graph.scopes import current_origin
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.model import Entry, Mismatch, Model

_MOST_LISTED = 8


def _entries(model: Model, prefix: str = "", within: tuple[int, ...] = ()) -> dict[str, Entry]:
    """The entries of `model` and its children, by key. As in PyTorch, a shared one has several."""
    found = {prefix + key: entry for key, entry in model._entries().items()}
    for name, child in model._children().items():
        if id(child) not in (inside := (*within, id(model))):
            found |= _entries(child, f"{prefix}{model._key_of(name)}.", inside)
    return found


def _value(entry: Entry) -> Array:
    if entry.variable is None:
        return np.zeros((), np.int64)
    whole = entry.variable._held().read()
    if entry.part is None:
        return whole
    start, shape = entry.part
    return whole[start : start + math.prod(shape)].reshape(shape)


def state_dict(model: Model) -> dict[str, Array]:
    return {key: _value(entry).copy() for key, entry in _entries(model).items()}


def _listed(title: str, items: Sequence[str]) -> list[str]:
    more = f" and {len(items) - _MOST_LISTED} more" * (len(items) > _MOST_LISTED)
    return [f"\n  {title}: {', '.join(items[:_MOST_LISTED])}{more}"] * bool(items)


def load_state_dict(model: Model, values: Mapping[str, Any], strict: bool, source: str) -> Mismatch:
    """Give `model` these values, all or none. `source` is what errors call them."""
    if not isinstance(values, Mapping):
        raise DTypeError(
            f"a state is a dict, not {type(values).__name__}", fix="for a file, use load_weights"
        )
    entries = _entries(model)
    arrays: dict[Entry, Array] = {}
    misshapen = []
    for key, entry in entries.items():
        if key in values and (x := entry.variable) is not None:
            dtype = x.storage.dtype if x.storage else x.declared_dtype
            arrays[entry] = array = as_array(values[key], dtype, f"the value of {key!r}")
            if x.storage and array.shape != (wanted := _value(entry).shape):
                misshapen.append(f"{key} is {array.shape}, not {wanted}")
    # Files leave out all but one of the keys of a tied weight.
    missing = [
        key for key, entry in entries.items() if entry.variable is not None and entry not in arrays
    ]
    unexpected = [str(key) for key in values if key not in entries]
    if misshapen or (strict and (missing or unexpected)) or (values and entries and not arrays):
        lists = (
            _listed("missing", missing)
            + _listed("unexpected", unexpected)
            + _listed("misshapen", misshapen)
        )
        raise (ShapeError if misshapen else ArgumentError)(
            f"{source} does not fit {type(model).__name__}, so nothing was loaded:{''.join(lists)}",
            origin=current_origin(),
            fix="rename or transpose those entries; or leave them out, and pass strict=False",
        )
    to_the_end(lambda: _assign(arrays))
    return Mismatch(missing, unexpected)


def _assign(arrays: Mapping[Entry, Array]) -> None:
    for (variable, part), array in arrays.items():
        assert variable is not None
        if part is not None:
            variable._held().view()[part[0] : part[0] + array.size] = array.ravel()
        else:
            load_variable(variable, array)


def load_variable(variable: Tensor, array: Array) -> None:
    """Give `variable` a saved value. One that was declared with no shape takes the value's."""
    variable.set_value(array)
    if variable.spec is None:
        variable._take_shape(array.shape)
