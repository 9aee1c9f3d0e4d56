"""The grammar of protobuf's text format."""

from __future__ import annotations

from typing import Any, NamedTuple

from google.protobuf.descriptor import FieldDescriptor

from dragonlite.base.limits import require_memory
from dragonlite.caffe.formats.dialects.index import load_installed
from dragonlite.caffe.formats.prototxt import complaints
from dragonlite.caffe.formats.prototxt.complaints import Complaint
from dragonlite.caffe.formats.prototxt.harmless import OTHER_ENGINES, is_harmless
from dragonlite.caffe.formats.prototxt.source import Source
from dragonlite.caffe.formats.prototxt.tokens import (
    END,
    Token,
    is_string,
    plain_value,
    string_value,
    tokenize,
)
from dragonlite.caffe.formats.prototxt.user_blocks import block_of, is_block_name
from dragonlite.errors import FormatError, Origin
from dragonlite.proto import Message

_PARSED_BYTES = 48  # for each character: its share of the tokens and their positions
_CLOSER_OF = {"{": "}", "<": ">"}
_LAYER_MESSAGES = ("LayerParameter", "V1LayerParameter", "V0LayerParameter")
# Fields that only some forks repeat, and where the further values go.
_REPEATED_IN_FORKS = {
    "caffe.TransformationParameter.resize_param": "more_resize_param",
    "caffe.SolverParameter.device_id": "more_device_id",
}


class _Block(NamedTuple):
    """A nested message that is open: its field, its line, and the index of its first token."""

    field: Any
    line: int
    start: int


def _is_repeated(field: Any) -> bool:
    # protobuf 7 has only `is_repeated`, and protobuf 4 only `label`.
    if hasattr(field, "is_repeated"):
        return bool(field.is_repeated)
    return bool(field.label == field.LABEL_REPEATED)


def _member(message: Message, field: Any) -> Any:
    return message.Extensions[field] if field.is_extension else getattr(message, field.name)


class Parser:
    """Fills one message from one text, by recursive descent."""

    def __init__(self, text: str, file_name: str) -> None:
        fix = "check that it is a prototxt, and keep weights in a caffemodel"
        require_memory(_PARSED_BYTES * len(text), f"parsing {file_name!r}", fix)
        self._file = file_name
        self._tokens = tokenize(text)
        self._position = 0
        self._blocks: list[_Block] = []

    def parse(self, message: Message) -> Source:
        source = Source(self._file, 1)
        self._fields(message, source, END)
        return source

    @property
    def _token(self) -> Token:
        return self._tokens[self._position]

    def _take(self) -> Token:
        token = self._token
        if token.text != END:
            self._position += 1
        return token

    def _accept(self, *texts: str) -> bool:
        if self._token.text not in texts:
            return False
        self._take()
        return True

    def _fields(self, message: Message, source: Source, closer: str) -> None:
        fields = message.DESCRIPTOR.fields_by_name
        while not self._accept(closer):
            name = self._field_name()
            field = self._registered_block(message, name.text)
            # Only identifiers are looked up: a stray byte is not a string that protobuf can take.
            if field is None and (not name.text.isidentifier() or name.text not in fields):
                if not self._skip_harmless(name, message):
                    self._unknown_field(name, message, source)
            else:
                self._field(message, field or fields[name.text], source, name.line)
            self._accept(",", ";")

    def _skip_harmless(self, name: Token, message: Message) -> bool:
        """Pass over the value of a fork's field that changes no result. False if it is not one."""
        start = self._position
        self._accept(":")
        value = self._take().text
        depth = int(value == "{")
        if is_harmless(message.DESCRIPTOR.name, name.text, value):
            value = self._take().text if value == "-" else value
            while depth and self._token.text != END:
                depth += {"{": 1, "}": -1}.get(self._take().text, 0)
            if not depth and (value == "{" or is_string(value) or value[:1].isalnum()):
                return True
        self._position = start
        return False

    def _unknown_field(self, name: Token, message: Message, source: Source) -> None:
        """Raise for a field that `message` lacks. A subclass may read its value instead."""
        raise self._not_a_field(name, message)

    def _field_name(self) -> Token:
        """Take a field's name. protobuf prints that of a registered block as `[package.name]`."""
        token = self._take()
        if token.text == "[" and "." in self._token.text:
            token = Token(self._take().text.rpartition(".")[2], token.line)
            self._accept("]")
        return token

    def _registered_block(self, message: Message, name: str) -> Any:
        if message.DESCRIPTOR.name != "LayerParameter":
            return None
        if name.endswith("_param") and name not in message.DESCRIPTOR.fields_by_name:
            load_installed(self._layer().get("type", ""))
        if not is_block_name(name):
            return None
        block = block_of(self._layer().get("type"))
        return block if block is not None and block.name == name else None

    def _field(self, message: Message, field: Any, source: Source, line: int) -> None:
        """Read all that follows a field's name: one value, or a list of them."""
        if more := _REPEATED_IN_FORKS.get(field.full_name):
            field = self._first_or_more(message, field, more, source)
        occurrences = source.children.setdefault(field.name, [])
        repeated = _is_repeated(field)
        if occurrences and not repeated:
            raise self._error(line, complaints.given_twice(field, occurrences[0].line))
        if not self._accept(":") and field.message_type is None:
            raise self._error(line, complaints.missing_colon(field, self._token.text))

        if not (repeated and self._accept("[")):
            occurrences.append(self._value(message, field, line))
        elif not self._accept("]"):
            occurrences.append(self._value(message, field, self._token.line))
            while self._accept(","):
                occurrences.append(self._value(message, field, self._token.line))
            if not self._accept("]"):
                raise self._error(self._token.line, complaints.open_list(field, self._token.text))

    def _first_or_more(self, message: Message, field: Any, more: str, source: Source) -> Any:
        """`field` for its first value, and the field `more` for a list or a later one."""
        listed = "[" in (token.text for token in self._tokens[self._position : self._position + 2])
        later = listed or field.name in source.children
        return message.DESCRIPTOR.fields_by_name[more] if later else field

    def _value(self, message: Message, field: Any, line: int) -> Source:
        source = Source(self._file, line)
        if field.message_type is not None:
            self._block(message, field, source, line)
        elif _is_repeated(field):
            getattr(message, field.name).append(self._scalar(field, line))
        else:
            setattr(message, field.name, self._scalar(field, line))
        return source

    def _block(self, parent: Message, field: Any, source: Source, line: int) -> None:
        opener = self._take()
        if opener.text not in _CLOSER_OF:
            raise self._error(line, complaints.not_a_block(field, opener.text))
        member = _member(parent, field)
        message = member.add() if _is_repeated(field) else member
        message.SetInParent()  # an empty block still counts as given

        self._blocks.append(_Block(field, line, self._position))
        self._fields(message, source, _CLOSER_OF[opener.text])
        if not message.IsInitialized():
            raise self._error(line, complaints.incomplete(field, message))
        self._blocks.pop()

    def _scalar(self, field: Any, line: int) -> str | bytes | bool | int | float:
        text = self._take().text
        if field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
            if not is_string(text):
                raise self._error(line, complaints.bad_value(field, text))
            pieces = [text]
            while is_string(self._token.text):
                pieces.append(self._take().text)
            try:
                return string_value(field, pieces)
            except ValueError:
                raise self._error(line, complaints.bad_escape(field, pieces)) from None

        if text == "-":
            text += self._take().text
        try:
            return plain_value(field, text)
        except ValueError:
            if field.name == "engine" and field.enum_type and text in OTHER_ENGINES:
                return int(field.default_value)
            raise self._error(line, complaints.bad_value(field, text)) from None

    def _not_a_field(self, token: Token, message: Message) -> FormatError:
        if token.text == END:
            block = self._blocks[-1]
            return self._error(block.line, complaints.never_closed(block.field))
        if not token.text.isidentifier():
            return self._error(token.line, complaints.stray_token(token.text))
        open_blocks = [(block.field, block.line) for block in self._blocks]
        complaint = complaints.unknown_field(
            token.text, message.DESCRIPTOR, open_blocks, self._layer().get("type")
        )
        return self._error(token.line, complaint)

    def _layer(self) -> dict[str, str]:
        """The name and the type of the layer that is open, as far as it has them."""
        identity: dict[str, str] = {}
        for block in self._blocks:
            if block.field.message_type.name in _LAYER_MESSAGES:
                identity |= self._name_and_type(block)
        return identity

    def _error(self, line: int, complaint: Complaint) -> FormatError:
        identity = self._layer()
        origin = Origin(self._file, line, identity.get("name"), identity.get("type"))
        return FormatError(complaint.problem, origin=origin, fix=complaint.fix)

    def _name_and_type(self, layer: _Block) -> dict[str, str]:
        """A layer's name and type, from the tokens, since they may stand after the mistake."""
        found: dict[str, str] = {}
        depth = 0
        for index in range(layer.start, len(self._tokens) - 2):
            key, colon, value = (token.text for token in self._tokens[index : index + 3])
            depth += (key in _CLOSER_OF) - (key in _CLOSER_OF.values())
            if depth < 0:
                break
            readable = is_string(value) or value.isidentifier()
            if depth == 0 and key in ("name", "type") and colon == ":" and readable:
                found.setdefault(key, complaints.without_surrogates(value).strip("\"'"))
        return found
