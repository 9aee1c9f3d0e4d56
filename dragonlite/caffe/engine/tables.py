"""A net's dicts and lists of blobs, in which an assignment takes effect or raises."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.parameters import Parameter
from dragonlite.errors import ReadOnlyError, ShapeError

_V = TypeVar("_V")


class Ordered(OrderedDict[str, _V]):
    """An OrderedDict with Python 2's methods, which most pycaffe scripts use."""

    def iteritems(self) -> Iterator[tuple[str, _V]]:
        return iter(self.items())

    def iterkeys(self) -> Iterator[str]:
        return iter(self)

    def itervalues(self) -> Iterator[_V]:
        return iter(self.values())

    def has_key(self, key: str) -> bool:
        return key in self


class Table(Ordered[_V]):
    """A dict such as `net.blobs`. An entry cannot be replaced; `fix` says what to do instead."""

    def __init__(self, name: str, entries: Iterable[tuple[str, _V]], fix: str):
        super().__init__()
        for key, value in entries:
            super().__setitem__(key, value)
        self._name, self._fix = name, fix

    def __setitem__(self, key: str, value: _V) -> None:
        if key not in self:
            super().__setitem__(key, value)
        elif isinstance(held := self[key], BlobVec):
            held[:] = value
        elif value is not held:
            message = f"net.{self._name}[{key!r}] cannot be assigned"
            raise ReadOnlyError(message, fix=self._fix.format(repr(key)))

    def copy(self) -> Any:
        return Ordered(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as a plain `Ordered`, whose entries can be replaced."""
        return Ordered, (list(self.items()),)

    def __or__(self, other: Any) -> Any:
        return Ordered(self) | other


def _unless_parameters(method: Callable[..., Any]) -> Callable[..., Any]:
    """The list `method`, made to raise on the parameters of a layer that is in a net."""

    @functools.wraps(method)
    def change_length(self: BlobVec, *arguments: Any) -> Any:
        if self.parameters is not None:
            raise ReadOnlyError(
                "a layer that is in a net cannot gain or lose a parameter",
                fix="change the prototxt; a Python layer adds its blobs in setup()",
            )
        return method(self, *arguments)

    return change_length


class BlobVec(list[Blob]):
    """A list of blobs. In a layer's list of `parameters`, assigning a blob shares its weights."""

    def __init__(
        self, iterable: Iterable[Blob] = (), /, parameters: Sequence[Parameter] | None = None
    ):
        super().__init__(iterable)
        self.parameters = parameters

    def add_blob(self, *dims: int) -> None:
        """Append a blob of zeros."""
        self.append(Blob())
        self[-1].reshape(*dims)

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.parameters is None:
            super().__setitem__(index, value)
            return
        several = isinstance(index, slice)
        parameters = self.parameters[index] if several else [self.parameters[index]]
        blobs = list(value) if several and isinstance(value, Iterable) else [value]
        if len(blobs) != len(parameters) or not all(type(blob) is Blob for blob in blobs):
            raise ReadOnlyError(
                "a parameter can be replaced only by one Blob",
                fix="to give it values, write net.params[name][i].data[...] = array",
            )
        for parameter, blob in zip(parameters, blobs, strict=True):
            if blob.shape != parameter.blob.shape:
                raise ShapeError(
                    f"{parameter.blob.name} has shape {parameter.blob.shape}, not {blob.shape}",
                    fix="copy the values, with data[...] = blob.data.reshape(...)",
                )
        for parameter, blob in zip(parameters, blobs, strict=True):
            parameter.share(blob.data_storage)

    append = _unless_parameters(list.append)
    extend = _unless_parameters(list.extend)
    insert = _unless_parameters(list.insert)
    pop = _unless_parameters(list.pop)
    remove = _unless_parameters(list.remove)
    clear = _unless_parameters(list.clear)
    __delitem__ = _unless_parameters(list.__delitem__)
    __iadd__ = _unless_parameters(list.__iadd__)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlobVec, (list(self),)
