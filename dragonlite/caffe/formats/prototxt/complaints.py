"""What to tell the user about each mistake in a prototxt, with its likeliest remedy."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple

from google.protobuf.descriptor import FieldDescriptor

from dragonlite.base.files import decode_name
from dragonlite.caffe.formats.dialects.index import OWN_LAYER, lacking_field, lacking_layer
from dragonlite.caffe.formats.prototxt.tokens import END, INTEGER_RANGES, is_string
from dragonlite.caffe.formats.prototxt.user_blocks import block_of
from dragonlite.errors import did_you_mean
from dragonlite.proto import Message, caffe_pb2


class Complaint(NamedTuple):
    problem: str
    fix: str


_CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019"
_CHARACTER_REMEDIES = {
    **dict.fromkeys(_CURLY_QUOTES, 'replace the curly quotes with straight ones (")'),
    **dict.fromkeys("\"'", "close the string on the line where it starts"),
    **dict.fromkeys("\u2212\u2013\u2014", "replace the typographic dash with a plain -"),
    "\uff1a": "replace the full-width colon with a plain :",
    "\x1b": "remove the colour codes that came from a terminal",
    "/": "comments start with #",
    "=": "write `name: value`, with a colon",
    "$": "this looks like a template: fill in its placeholders",
    "%": "this looks like a template: fill in its placeholders",
}


def without_surrogates(text: str) -> str:
    """`text` without the surrogate escapes that a terminal or a log file would refuse."""
    return decode_name(text.encode("utf-8", "surrogateescape"))


def _shown(token: str) -> str:
    if token == END:
        return "the end of the file"
    text = without_surrogates(token if len(token) <= 60 else token[:60] + "...")
    return text if is_string(token) else repr(text)


def given_twice(field: Any, first_line: int | None) -> Complaint:
    return Complaint(
        f"{field.name!r} may be given only once, and line {first_line} already gives it",
        "keep one of the two",
    )


def missing_colon(field: Any, token: str) -> Complaint:
    return Complaint(
        f"expected ':' after {field.name!r}, found {_shown(token)}",
        _CHARACTER_REMEDIES.get(token, f"write `{field.name}: value`"),
    )


def open_list(field: Any, token: str) -> Complaint:
    return Complaint(
        f"expected ',' or ']' in the list of {field.name!r}, found {_shown(token)}",
        f"write `{field.name}: [first, second]`",
    )


def not_a_block(field: Any, token: str) -> Complaint:
    example = field.message_type.fields[0].name
    return Complaint(
        f"expected '{{' after {field.name!r}, found {_shown(token)}",
        f"it holds fields, not a value: write `{field.name} {{ {example}: ... }}`",
    )


def incomplete(field: Any, message: Message) -> Complaint:
    missing = " and ".join(repr(name) for name in message.FindInitializationErrors())
    return Complaint(f"{field.name!r} lacks {missing}", f"add {missing}")


def never_closed(field: Any) -> Complaint:
    return Complaint(
        f"the file ends before this {field.name!r} block is closed",
        "add the missing closing brace, or check that the file is complete",
    )


def bad_escape(field: Any, pieces: Sequence[str]) -> Complaint:
    return Complaint(
        f"the value of {field.name!r}, {_shown(' '.join(pieces))}, has an unknown escape",
        "in a Windows path, write / or \\\\ for each backslash",
    )


def stray_token(token: str) -> Complaint:
    if token in ("}", ">"):
        return Complaint(
            f"this {token!r} matches no opening bracket",
            "remove it, or look above for a block that is closed too early",
        )
    if token[0].isdigit():
        fix = "write decimals with a point, and several values as a list: `name: [1, 2]`"
    else:
        fix = _CHARACTER_REMEDIES.get(token, "remove it, or start a comment with #")
    return Complaint(f"expected the name of a field, found {_shown(token)}", fix)


def foreign_layer(layer_type: str | None) -> Complaint | None:
    """The complaint about an unsupported layer type, if its fork is known."""
    fork = lacking_layer(layer_type or "")
    if fork is None:
        return None
    problem = f"layer type {layer_type!r} comes from {fork}, and is not supported"
    return Complaint(problem, fork.advice or OWN_LAYER)


def bad_value(field: Any, token: str) -> Complaint:
    if field.full_name == "caffe.V1LayerParameter.type" and (foreign := foreign_layer(token)):
        return foreign
    kind = field.cpp_type
    if kind == FieldDescriptor.CPPTYPE_STRING:
        wanted, fix = "a quoted string", _string_remedy(field, token)
    elif kind == FieldDescriptor.CPPTYPE_ENUM:
        wanted, fix = f"a {field.enum_type.name}", _enum_remedy(field, token)
    else:
        if kind == FieldDescriptor.CPPTYPE_BOOL:
            wanted, example = "true or false", "true"
        elif kind in INTEGER_RANGES:
            limits = INTEGER_RANGES[kind]
            wanted, example = f"a whole number from {limits[0]} to {limits[-1]}", "1"
        else:
            wanted, example = "a number", "0.01"
        fix = (
            "remove the quotes" if is_string(token) else f"write it like `{field.name}: {example}`"
        )
    if token == "[":
        fix = "it takes one value, not a list"
    return Complaint(
        f"{field.name!r} must be {wanted}, not {_shown(token)}", _CHARACTER_REMEDIES.get(token, fix)
    )


def _string_remedy(field: Any, token: str) -> str:
    if field.full_name == "caffe.LayerParameter.type" and token.isupper() and len(token) > 3:
        return (
            'a `layer` block takes a quoted type, such as "Convolution";'
            " bare types in capitals belong to the older `layers` blocks"
        )
    return "put the value in double quotes"


def _enum_remedy(field: Any, token: str) -> str:
    names = [value.name for value in field.enum_type.values]
    if is_string(token) and field.full_name == "caffe.V1LayerParameter.type":
        return "quoted types belong to `layer` blocks: write `layer`, not `layers`"
    if is_string(token) and token[1:-1] in names:
        return "remove the quotes"
    return did_you_mean(token.strip("\"'"), names) or f"choose from {', '.join(names)}"


def unknown_field(
    name: str, message: Any, open_blocks: Sequence[tuple[Any, int]], layer_type: str | None
) -> Complaint:
    """The complaint about a field that `message` lacks.

    `open_blocks` has the field and the line of each block around `name`, outermost first.
    """
    if (registered := block_of(layer_type)) is not None:
        if message.name == "LayerParameter" and name.endswith("_param"):
            problem = f"{layer_type} layers have no block {name!r}"
            return Complaint(problem, f"the one in their schema is {registered.name!r}")
    elif foreign := foreign_layer(layer_type):
        return Complaint(f"{foreign.problem}; nor is its field {name!r}", foreign.fix)
    if fork := lacking_field(message.name, name):
        problem = f"field {name!r} comes from {fork}, and is not supported"
        return Complaint(problem, fork.advice or "remove it, if the net can do without it")
    if not open_blocks:
        return _unknown_top_level_field(name, message)

    block, line = open_blocks[-1]
    problem = f"{block.name!r} has no field {name!r}"
    if any(name in field.containing_type.fields_by_name for field, _ in open_blocks):
        return Complaint(
            problem,
            f"it belongs further out: does {block.name!r} (line {line}) lack its closing brace?",
        )
    return Complaint(problem, _misplaced_or_misspelt(name, message))


def _unknown_top_level_field(name: str, message: Any) -> Complaint:
    net, solver = caffe_pb2.NetParameter.DESCRIPTOR, caffe_pb2.SolverParameter.DESCRIPTOR
    if message is net and name in solver.fields_by_name:
        return Complaint(
            f"{name!r} is a solver's field, but this file is being read as a net",
            "give a solver file to get_solver(), and the file that its `net` field names to Net()",
        )
    if message is solver and name in net.fields_by_name:
        return Complaint(
            f"{name!r} is a net's field, but this file is being read as a solver",
            "give a net file to Net(), or name it in the `net` field of a solver file",
        )
    problem = f"{message.name} has no field {name!r}"
    if message is net and name in caffe_pb2.LayerParameter.DESCRIPTOR.fields_by_name:
        return Complaint(problem, "it belongs in a layer: is there a closing brace too many above?")
    return Complaint(problem, _misplaced_or_misspelt(name, message))


def _misplaced_or_misspelt(name: str, message: Any) -> str:
    owners = [
        field.name
        for field in message.fields
        if field.message_type is not None and name in field.message_type.fields_by_name
    ]
    if owners:
        return f"it belongs inside a block such as {' or '.join(map(repr, owners[:3]))}"

    # A fork's field must not pass for a typo. So the match has to be close, and it leaves out the
    # ending that dozens of names share.
    by_stem = {field.name.removesuffix("_param"): field.name for field in message.fields}
    close = difflib.get_close_matches(name.lower().removesuffix("_param"), by_stem, n=1, cutoff=0.8)
    if close:
        return f"did you mean {by_stem[close[0]]!r}?"
    if message.name == "LayerParameter" and name.endswith("_param"):
        return f"check the spelling; if the layer comes from a fork of Caffe, {OWN_LAYER}"
    return "check the spelling; if it comes from a fork of Caffe, the net may work without it"
