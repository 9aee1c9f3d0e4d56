"""Attributes whose assignment would otherwise pass in silence, and change nothing."""

from __future__ import annotations

import numbers
import sys
from typing import TYPE_CHECKING, Any

from dragonlite.errors import ReadOnlyError, did_you_mean, warn


class ReadOnly:
    """An attribute that is assigned once. Reading it runs no Python code."""

    def __init__(self, fix: str):
        self._fix = fix

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: object) -> None:
        if vars(instance).setdefault(self._name, value) is not value:
            message = f"{type(instance).__name__}.{self._name} cannot be assigned"
            raise ReadOnlyError(message, fix=self._fix)


def read_only(fix: str) -> Any:
    """A `ReadOnly`, which passes for the type that the attribute is annotated with."""
    return ReadOnly(fix)


class NoSuchSetting:
    """A setting that other libraries have. Assigning it warns, and only stores the value."""

    def __init__(self, fix: str):
        self._fix = fix

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None or self._name not in vars(instance):
            raise AttributeError(f"{owner.__name__} has no attribute {self._name!r}; {self._fix}")
        return vars(instance)[self._name]

    def __set__(self, instance: object, value: object) -> None:
        _warn_of_setting(instance, self._name, self._fix)
        vars(instance)[self._name] = value


class CheckedSettings:
    """A mixin that catches misspelt settings.

    It warns when outside code assigns a number, a string or None to a public attribute that the
    object does not have.
    """

    if not TYPE_CHECKING:  # which would then allow any assignment

        def __setattr__(self, name: str, value: object) -> None:
            plain = isinstance(value, numbers.Number | str | None)
            new = plain and name[0] != "_" and not hasattr(self, name)
            if new and sys._getframe(1).f_locals.get("self") is not self:
                _warn_of_setting(self, name, self._remedy_for(name))
            super().__setattr__(name, value)

    def _remedy_for(self, name: str) -> str:
        names = [name for name in vars(self) if name[0] != "_"]
        return did_you_mean(name, names) or f"it has {', '.join(names)}"


def _warn_of_setting(instance: object, name: str, fix: str) -> None:
    warn(f"{type(instance).__name__} has no setting {name!r}, so that changes nothing", fix)
