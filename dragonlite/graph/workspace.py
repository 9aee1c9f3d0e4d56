"""The workspace: a namespace of tensors, which feeds, fetches and saves their values by name."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dragonlite.base.files import StrPath
from dragonlite.base.turns import Turn
from dragonlite.core.archive import WORKSPACE, read_archive, write_archive
from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import FLOAT32, as_dtype
from dragonlite.core.memory import Array
from dragonlite.core.revisions import revisions
from dragonlite.core.storage import Storage
from dragonlite.errors import (
    ArgumentError,
    DTypeError,
    GraphError,
    ShapeError,
    UnknownNameError,
    blaming,
    did_you_mean,
    warn,
)
from dragonlite.graph.defaults import Defaults
from dragonlite.graph.deferred import Reference
from dragonlite.graph.names import Names
from dragonlite.graph.scopes import current_origin, setting
from dragonlite.graph.tensor import Tensor, shapes_fit

TensorOrName: TypeAlias = Tensor | str

# The lock for giving names. All workspaces share it, so that they stay plain data.
_naming = Turn()


class Workspace:
    """Holds named tensors, and so their values. `workspace[name]` finds one.

    Its methods take a tensor or a name. A name is taken as it is, with no scope's prefix.
    """

    def __init__(self, name: str = ""):
        self.name = name
        self._tensors = Names()
        self._last_number: dict[tuple[str, str], int] = {}
        self._promised: set[str] = set()
        #: What makes the tensor for a name when it is asked for, as a net's blobs are.
        self._offered: dict[str, Callable[[], Tensor]] = {}
        #: For a name `<x>_grad`: the one of x's gradients that a function has computed last.
        self.latest_gradients = weakref.WeakValueDictionary[str, Tensor]()

    def _reference(self) -> Workspace | weakref.ref[Workspace]:
        """The reference that a tensor keeps to this workspace.

        It is strong, since a script may keep a tensor and drop the workspace.
        """
        return self

    @contextmanager
    def as_default(self) -> Iterator[Workspace]:
        """Declare tensors in this workspace, in this thread, until the block ends."""
        with setting(Defaults.entered, self):
            yield self

    def has(self, tensor: TensorOrName) -> bool:
        if not isinstance(tensor, Tensor):
            return _checked_name(tensor) in self._tensors or tensor in self._offered
        if isinstance(tensor.op, Reference):
            return tensor.workspace is self and self.has(tensor.name)
        return self._tensors.get(tensor.name) is tensor

    __contains__ = has

    def __getitem__(self, name: str) -> Tensor:
        found = self._get(name)
        if found is None:
            raise UnknownNameError(
                f"the workspace has no tensor named {name!r}",
                fix=lambda: (
                    did_you_mean(name, self.names())
                    or "declare it first, or enter its workspace with as_default()"
                ),
            )
        return found

    def _get(self, name: str) -> Tensor | None:
        found = self.latest_gradients.get(_checked_name(name))
        if found is None:
            found = self._tensors.get(name)
            if name in self._offered and (found is None or found.gradient_of):
                return self._offered[name]()
        return found

    def _offer(self, name: str, make: Callable[[], Tensor]) -> None:
        """Let `name` stand for what `make` gives, unless a tensor has it."""
        self._offered.setdefault(name, make)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names())

    def names(self) -> list[str]:
        return list(self._tensors.alive() | self._offered)

    def _find(self, tensor: TensorOrName) -> Tensor:
        return tensor.resolved() if isinstance(tensor, Tensor) else self[tensor]

    def unique_name(self, base: str, suffix: str = "") -> str:
        """The first of base, base_1, base_2, and so on that is not in use, nor was given before."""
        with _naming.lock:
            name = _checked_name(base) + suffix
            while self._tensors.was_given(name) or name in self._promised:
                number = self._last_number.get((base, suffix), 0) + 1
                name, self._last_number[base, suffix] = f"{base}_{number}{suffix}", number
            self._promised.add(name)
        return name

    def add(self, tensor: Tensor, base: str, suffix: str = "") -> str:
        """Register `tensor` under this name or, if that is taken, under a unique one."""
        with _naming.lock:
            taken = self._tensors.was_given(base + suffix)
            name = self.unique_name(base, suffix) if taken else base + suffix
            self._promised.discard(name)
            self._tensors[name] = tensor
        return name

    def _leave_to_others(self, tensor: Tensor) -> None:
        """Hold `tensor` weakly, so that it is listed only while something else keeps it alive."""
        self._tensors.loosen(tensor.name)

    def _add_gradient(self, gradient: Tensor, of: Tensor) -> str:
        """Name a gradient `<x>_grad`. It lasts as long as the name of x does."""
        name = self.add(gradient, f"{of.name}_grad")
        if self._tensors.is_loose(of.name):
            of.owner = of.owner, gradient
            self._tensors.loosen(name)
        return name

    def feed(
        self, tensor: TensorOrName, value: ArrayLike, dtype: DTypeLike | None = None
    ) -> Tensor:
        """Give a tensor a copy of `value`. A new name declares one, with no fixed shape.

        The tensor's own dtype wins, then `dtype`, then the array's. Other values are float32.
        """
        if isinstance(tensor, Tensor) and isinstance(tensor.op, Reference):
            return (tensor.workspace or self).feed(tensor.name, value, dtype)
        x = tensor if isinstance(tensor, Tensor) else self._get(tensor)
        with blaming(current_origin()):
            if x is not None and (x.op or x.spec or x.storage or x.states_dtype):
                return x.set_value(value)
            typed = isinstance(value, np.generic) or hasattr(value, "__dlpack_device__")
            wanted = as_dtype(dtype) if dtype is not None else None if typed else FLOAT32
            array = as_array(value, wanted, "the value to feed")
        x = self._declare(str(tensor), array.dtype) if x is None else x
        x.storage, x.filler = Storage.of(array), None
        return x

    def _declare(self, name: str, dtype: DTypeLike | None) -> Tensor:
        """Declare a tensor with no fixed shape under exactly this name, which must be unused."""
        if not name:
            raise ArgumentError("a tensor cannot be fed under an empty name", fix="name it")
        x = Tensor(None, None, dtype)
        x.name, x.workspace = self.add(x, name), self
        return x

    def fetch(self, tensor: TensorOrName) -> Array:
        """A copy of the value."""
        return self._find(tensor).get_value()

    def alias(self, tensor: TensorOrName, name: str) -> None:
        """Make `name` another name for the tensor. An alias can be moved to another tensor."""
        x, old = self._find(tensor), self._tensors.get(_checked_name(name))
        if not name or (old is not None and old is not x and old.name == name):
            raise ArgumentError(
                f"{name!r} cannot be an alias: " + ("a tensor has it" if name else "it is empty"),
                fix="choose another name",
            )
        self._tensors[name] = x
        self.latest_gradients.pop(name, None)
        revisions.advance()  # a Ref in a compiled function may now mean another tensor

    def reset(self, tensor: TensorOrName) -> None:
        """Give back a tensor's memory. It keeps its name and its shape, and reads as zeros."""
        if storage := self._find(tensor).storage:
            storage.clear()

    def clear(self) -> None:
        """Forget every name. A tensor's value then lasts only while something else holds it."""
        with _naming.lock:
            self._tensors, self._last_number, self._promised = Names(), {}, set()
            self._offered = {}
            self.latest_gradients.clear()

    def merge_from(self, other: Workspace) -> None:
        """Share `other`'s tensors under their names, but for the names that are taken here."""
        if not isinstance(other, Workspace):
            raise DTypeError(f"merge_from takes a workspace, not {type(other).__name__}")
        with _naming.lock:
            theirs = other._tensors.alive()
            self._tensors.update({name: x for name, x in theirs.items() if name not in self})
            self._offered = other._offered | self._offered

    def save(self, path: StrPath, tensors: Iterable[TensorOrName] | None = None) -> None:
        """Write the values of `tensors`, or else of every variable, by name."""
        if tensors is None:
            tensors = [
                n for n, x in self._tensors.alive().items() if is_state(x) and self._owns(n, x)
            ]
        values: dict[str, Tensor] = {}
        for tensor in [tensors] if isinstance(tensors, Tensor | str) else tensors:
            x = self._find(tensor)
            name = tensor if isinstance(tensor, str) else x.name
            if not name or (name in values and values[name] is not x):
                raise ArgumentError(
                    f"{x.label} has no name of its own, so it could not be restored",
                    fix="give it an alias, and save that",
                )
            values[name] = x
        arrays = [(name, x._held().read()) for name, x in values.items()]
        write_archive(path, WORKSPACE, WORKSPACE.message(), arrays)

    def _owns(self, name: str, x: Tensor) -> bool:
        """Whether `name` is the name to save `x` under, and not a second one for it."""
        return name == x.name or self._tensors.get(x.name) is not x

    def restore(self, path: StrPath) -> list[str]:
        """Give tensors their saved values, all or none. Returns their names.

        Saved names that the workspace lacks are skipped.
        """
        archive, file = read_archive(path, WORKSPACE), os.fspath(path)
        saved = dict(zip((x.name for x in archive.message.tensors), archive.values, strict=True))
        values = {n: _restorable(self[n], saved[n], file) for n in saved if n in self}
        if saved and not values:
            raise UnknownNameError(
                f"the workspace has none of the tensors in {file!r}, such as {next(iter(saved))!r}",
                fix="declare them first, under the same names; or use a model's load_weights",
            )
        self._warn_of_namesakes(saved, file)
        for name, array in values.items():
            self.feed(name, array)
        return list(values)

    def _warn_of_namesakes(self, saved: Mapping[str, Array], file: str) -> None:
        """Warn if the file restores an older copy of a variable, and not the newest.

        A model that is built again gets numbered names, such as `w_1`, which the file lacks.
        """
        plain = {(plain_name(name), array.shape): name for name, array in saved.items()}
        for name, x in self._tensors.alive().items():
            twin = x.storage and is_state(x) and plain.get((plain_name(name), x.storage.shape))
            if twin and name not in saved and (twin not in self or self[twin].serial < x.serial):
                return warn(
                    f"{file!r} has a value for {twin!r}, but none for the newer {name!r}",
                    "if the model was built again, use its save_weights and load_weights; or "
                    "call reset_default_workspace() before building it",
                )
        return None


def plain_name(name: str) -> str:
    """A name without the numbers that made it unique."""
    return re.sub(r"(_[0-9]+)+$", "", name)


class OwnedWorkspace(Workspace):
    """A workspace that lives as long as its owner, such as a net, holds it.

    Its tensors refer to it weakly. So they form no cycle with it, and their memory is freed as
    soon as the owner is dropped. A tensor that outlives it keeps its name and its value.
    """

    def _reference(self) -> weakref.ref[Workspace]:
        return weakref.ref(self)


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise DTypeError(f"a tensor or a name is needed, not {type(name).__name__}")
    return name


def is_state(x: Tensor) -> bool:
    """Whether `x` is a variable that holds a value, and so is part of a model's state."""
    return x.op is None and x.is_variable and x.storage is not None


def _restorable(x: Tensor, array: Array, file: str) -> Array:
    """`array` converted for `x`. It raises now for whatever would fail in restoring it."""
    if x.op is not None and x.storage is None:
        raise GraphError(
            f"{file!r} has a value for {x.label}, which is computed here",
            fix="restore into the graph that was saved, or save only the variables",
        )
    shape = x.shape if x.spec else x.storage.shape if x.storage else array.shape
    if not shapes_fit(shape, array.shape):
        raise ShapeError(
            f"{x.label} has shape {shape}, but {array.shape} in {file!r}; nothing was restored",
            fix="declare it with the saved shape, or under another name to skip it",
        )
    known = x.spec or x.storage
    dtype = known.dtype if known else x.declared_dtype if x.states_dtype else array.dtype
    return as_array(array, dtype, f"the value of {x.label} in {file!r}")


def reset_default_workspace() -> None:
    """Replace the outermost default workspace with an empty one."""
    if Defaults.entered.get() is not None:
        raise GraphError(
            "the default workspace cannot be reset inside an as_default() block",
            origin=current_origin(),
            fix="leave the block first, or call clear() on its workspace",
        )
    Defaults.outermost = Workspace()


def shared(value: ArrayLike, name: str | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """A variable with `value`'s shape and dtype, and a copy of it. Python floats are float32."""
    with blaming(current_origin()):
        array = as_array(value, None if dtype is None else as_dtype(dtype), "a shared value")
    return Tensor(name, array.shape, array.dtype).set_value(array)


reset_default_workspace()
