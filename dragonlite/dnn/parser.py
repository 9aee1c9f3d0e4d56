"""Parsing a prototxt as OpenCV does, which accepts any field that its schema lacks."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from dragonlite.caffe.forks.opencv.settings import Extras
from dragonlite.caffe.formats.prototxt import Source
from dragonlite.caffe.formats.prototxt.parser import Parser
from dragonlite.caffe.formats.prototxt.tokens import END, Token, is_string
from dragonlite.errors import FormatError
from dragonlite.proto import Message

# Blocks of our schema that OpenCV's lacks, on types that OpenCV runs or that its users register.
# Their values may have any type, as in `zoom_factor: 2.0`.
_UNTYPED_BLOCKS = (
    *("interp_param", "upsample_param", "shuffle_channel_param", "normalize_param"),
    *("resize_param", "swish_param", "clip_param", "bn_param", "crop_center_param"),
)
# Blocks of forks' types that OpenCV has too. It reads their fields by name alone.
_FOREIGN_BLOCKS = (
    *("accum_param", "augmentation_param", "correlation_param", "flow_warp_param"),
    *("reorg_param", "resample_param"),
)
_OPENERS, _CLOSERS = ("{", "<"), ("}", ">")


class TolerantParser(Parser):
    """Sets unknown fields aside, since a class that reads them may be registered later."""

    def __init__(self, text: str, file_name: str):
        super().__init__(text, file_name)
        #: By the `id` of their layer's source. Those outside any `layer` block are under None.
        self.extras: defaultdict[int | None, Extras] = defaultdict(Extras)
        self._open_layer: int | None = None

    def _block(self, parent: Message, field: Any, source: Source, line: int) -> None:
        outer = self._open_layer
        if field.full_name == "caffe.NetParameter.layer":
            self._open_layer = id(source)
        super()._block(parent, field, source, line)
        self._open_layer = outer

    def _field(self, message: Message, field: Any, source: Source, line: int) -> None:
        if field.name in _FOREIGN_BLOCKS and not field.is_extension:
            self._unknown_field(Token(field.name, line), message, source)
            return
        start, depth = self._position, len(self._blocks)
        try:
            super()._field(message, field, source, line)
        except FormatError as error:
            if field.name not in _UNTYPED_BLOCKS or field.is_extension:
                raise
            message.ClearField(field.name)
            self._position, self._blocks = start, self._blocks[:depth]
            self._set_aside(field.name, error)

    def _unknown_field(self, name: Token, message: Message, source: Source) -> None:
        error = self._not_a_field(name, message)
        if not name.text.isidentifier():
            raise error
        self._set_aside(name.text, error)

    def _set_aside(self, name: str, error: FormatError) -> None:
        """Read what follows a field's name, flattening any blocks. Bad grammar raises `error`."""
        extras, depth = self.extras[self._open_layer], 0
        while True:
            colon = self._accept(":")
            if self._accept(*_OPENERS):
                depth += 1
            elif colon:
                extras.add(name, self._words(error), error)
            else:
                raise error
            while depth and self._accept(*_CLOSERS, ",", ";"):
                depth -= self._tokens[self._position - 1].text in _CLOSERS
            if not depth:
                return
            if not (name := self._take().text).isidentifier():
                raise error

    def _words(self, error: FormatError) -> list[str]:
        """One value, or a list of them, as written."""
        listed, words = self._accept("["), []
        while not (listed and self._accept("]")):
            text = "-" * self._accept("-") + self._take().text
            if text in (END, *_OPENERS, *_CLOSERS):
                raise error
            words.append(text[1:-1] if is_string(text) else text)
            if not listed:
                break
            self._accept(",")
        return words
