"""A layer's settings as OpenCV hands them to a custom layer, unknown blocks included."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dragonlite.caffe.formats.prototxt import Source
from dragonlite.caffe.formats.prototxt.parser import Parser
from dragonlite.caffe.formats.prototxt.tokens import END, Token, is_string
from dragonlite.errors import FormatError
from dragonlite.proto import Message


@dataclass
class UnknownBlocks:
    #: What to raise if no custom class takes the layer.
    error: FormatError
    values: dict[str, Any]


class TolerantParser(Parser):
    """Sets a layer's unknown blocks aside, since its class may be registered after reading."""

    def __init__(self, text: str, file_name: str):
        super().__init__(text, file_name)
        #: By the `id` of the layer's source.
        self.unknown: dict[int, UnknownBlocks] = {}

    def _unknown_field(self, name: Token, message: Message, source: Source) -> None:
        error = self._not_a_field(name, message)
        self._accept(":")
        in_layer = message.DESCRIPTOR.name == "LayerParameter"
        if not (in_layer and name.text.endswith("_param") and self._accept("{")):
            raise error
        found: dict[str, list[str]] = {}
        key, depth, listing = "", 1, False
        while depth:
            if (text := self._take().text) == END:
                raise error
            depth += (text == "{") - (text == "}")
            listing = text == "[" or (listing and text != "]")
            if self._token.text in (":", "{") and text != ":" and not listing:
                key = text
            elif text not in ("{", "}", "[", "]", ":", ",", ";"):
                text = text + self._take().text if text == "-" else text
                found.setdefault(key, []).append(text[1:-1] if is_string(text) else text)
        blocks = self.unknown.setdefault(id(source), UnknownBlocks(error, {}))
        blocks.values.update({key: _one_or_all(values) for key, values in found.items()})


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
