"""Names that are imported, and attributes that are computed, on first use."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class cached_property(Generic[_T]):
    """`functools.cached_property` with no lock.

    In Python 3.11 all instances share one lock, which a forked child may find taken for good.
    """

    def __init__(self, compute: Callable[[Any], _T]):
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, instance: object, owner: type) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: _T = vars(instance).setdefault(self._name, self._compute(instance))
        return value


def resolved(name: str) -> Any:
    """Import something that is given as "module:member"."""
    module, _, member = name.partition(":")
    return getattr(importlib.import_module(module), member)


def import_on_use(package: str, modules: Iterable[str], members: Mapping[str, str]) -> None:
    """Make `package` import its submodules and members when they are first asked for.

    `modules` are paths within the package. `members` gives, for a path, the names it defines.
    """
    paths = {path.rpartition(".")[2]: path for path in modules}
    defined_in = {name: path for path, names in members.items() for name in names.split()}

    class Package(ModuleType):
        def __getattr__(self, name: str) -> object:
            if (path := paths.get(name) or defined_in.get(name)) is None:
                raise AttributeError(f"module {package!r} has no attribute {name!r}")
            module = importlib.import_module(f"{package}.{path}")
            value = vars(self)[name] = module if name in paths else getattr(module, name)
            return value

        def __setattr__(self, name: str, value: object) -> None:
            # Importing a submodule sets its name here, which must not hide a member's.
            if name not in defined_in or not isinstance(value, ModuleType):
                super().__setattr__(name, value)

        def __dir__(self) -> list[str]:
            return sorted({*vars(self), *paths, *defined_in})

    sys.modules[package].__class__ = Package
