"""Reading prototxt files, remembering the line of every field.

protobuf's own Python parser keeps no positions, and its errors name no layer and no remedy. So the
grammar is walked here, as Caffe's C++ parser walks it.
"""

from __future__ import annotations

import os

from dragonlite.base.files import StrPath, decode_text, is_text, read_bytes
from dragonlite.base.limits import LARGE_BYTES
from dragonlite.caffe.formats import MAX_PROTOTXT_BYTES
from dragonlite.caffe.formats.prototxt.parser import Parser
from dragonlite.caffe.formats.prototxt.source import Source
from dragonlite.errors import FormatError
from dragonlite.proto import Message

__all__ = ["MAX_PROTOTXT_BYTES", "Source", "parse_prototxt", "read_prototxt"]


def read_prototxt(
    path: StrPath, message_type: type[Message], content: bytes | None = None
) -> tuple[Message, Source]:
    """The `message_type` in a text file, or in its `content`, and where each field stands."""
    name = os.fspath(path)
    content = content or read_bytes(name, "prototxt", MAX_PROTOTXT_BYTES)
    try:
        if len(content) < LARGE_BYTES or is_text(content):
            return parse_prototxt(decode_text(content), message_type, name)
    except FormatError:
        if is_text(content):
            raise
    raise FormatError(
        f"{name!r} is a binary file, such as a caffemodel, not a text prototxt",
        fix="check the order of the arguments: the prototxt comes first, then the weights",
    )


def parse_prototxt(
    text: str, message_type: type[Message], file_name: str = "<string>"
) -> tuple[Message, Source]:
    """The `message_type` in `text`, and where each of its fields stands."""
    message = message_type()
    return message, Parser(text, file_name).parse(message)
