"""A layer's settings as OpenCV sees them: one flat dict, whichever block each stands in."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from dragonlite.errors import FormatError
from dragonlite.proto import Message

_T = TypeVar("_T", bool, int, float, str)
_TRUTHS = {"true": 1, "false": 0}


class Extras:
    """The fields of one layer that the schema lacks. It notes which of them have been read."""

    def __init__(self) -> None:
        self._words: dict[str, list[str]] = {}
        #: For each field that nothing has read, what a strict parser would have raised.
        self.unread: dict[str, FormatError] = {}
        self._errors: dict[str, FormatError] = {}

    def add(self, name: str, words: list[str], error: FormatError) -> None:
        if words:
            self._words.setdefault(name, []).extend(words)
            self.unread[name] = self._errors[name] = error

    def __contains__(self, name: str) -> bool:
        return name in self._words

    def get(self, name: str, default: _T) -> _T:
        """The field's last value, as the type of `default`."""
        return self.every(name, type(default))[-1] if name in self else default

    def every(self, name: str, kind: type[_T]) -> list[_T]:
        self.unread.pop(name, None)
        return [self._converted(name, word, kind) for word in self._words.get(name, ())]

    def _converted(self, name: str, word: str, kind: type[_T]) -> _T:
        if kind is str:
            return kind(word)
        try:
            number = float(_TRUTHS.get(word.lower(), word.removesuffix("f")))
        except ValueError:
            number = math.nan
        whole = number.is_integer() and abs(number) < 2**31
        if whole or (kind is float and math.isfinite(number)):
            return kind(number)
        wanted = {bool: "true or false", int: "a whole number"}.get(kind, "a number")
        raise self.refusal(name, f"give {wanted}")

    def refusal(self, name: str, fix: str) -> FormatError:
        """The error for a field whose value cannot be used."""
        written = ", ".join(self._words[name])
        return FormatError(f"{name} is {written}", origin=self._errors[name].origin, fix=fix)

    def as_written(self) -> dict[str, Any]:
        """Every field, as OpenCV hands it to a custom layer."""
        return {name: _one_or_all(self.every(name, str)) for name in self._words}


def warn_of_unread(groups: Iterable[Extras]) -> None:
    """Warn once of the fields that have had no effect, since one may be a misspelling."""
    unread: list[tuple[str, Any]] = []
    for extras in groups:
        unread += extras.unread.items()
        extras.unread.clear()
    if unread:
        names = ", ".join(dict.fromkeys(name for name, _ in unread))
        warnings.warn(f"ignoring {names}, as OpenCV does. {unread[0][1]}", stacklevel=2)


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def known_settings(layer: Message) -> dict[str, Any]:
    """The fields that the layer's `..._param` blocks state, in one flat dict."""
    settings: dict[str, Any] = {}
    for field, block in layer.ListFields():
        if field.name.endswith("_param"):
            _flatten(block, settings)
    return settings


def _flatten(block: Message, settings: dict[str, Any]) -> None:
    for field, value in block.ListFields():
        single = isinstance(value, str | bytes | int | float) or hasattr(value, "ListFields")
        values = [value] if single else list(value)
        if field.message_type:
            _flatten(values[0], settings)
            continue
        if field.enum_type:
            values = [field.enum_type.values_by_number[number].name for number in values]
        settings[field.name] = _one_or_all([int(x) if isinstance(x, bool) else x for x in values])
