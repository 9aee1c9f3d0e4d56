"""`dragonlite upgrade`."""

from __future__ import annotations

import re
from typing import Annotated

import typer
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from dragonlite.base.files import atomic_write, decode_text, is_text, read_bytes
from dragonlite.caffe.formats.prototxt import Source, parse_prototxt
from dragonlite.caffe.formats.upgrade import upgrade_net, upgrade_solver
from dragonlite.caffe.formats.weights import is_hdf5, read_caffemodel
from dragonlite.cli import messages
from dragonlite.errors import FormatError
from dragonlite.proto import Message, caffe_pb2

_WORD_OR_COMMENT = re.compile(r"#.*|(\w+)")


def upgrade(
    old: Annotated[str, typer.Argument(metavar="IN", help="A net, a solver or a caffemodel.")],
    new: Annotated[str, typer.Argument(metavar="OUT", help="The file to write. It may be IN.")],
) -> None:
    """Rewrite an old net, solver or caffemodel in the current syntax. Comments are not kept."""
    if is_hdf5(old):
        raise FormatError(
            f"{old!r} is an HDF5 file, which has no old syntax", fix="use it as it is"
        )
    content = read_bytes(old, "file")
    if is_text(content):
        kind, before, after = _upgrade_text(decode_text(content), old)
        content = text_format.MessageToString(after, as_utf8=True).encode()
    else:
        kind, (before, after) = "weights", _upgrade_weights(content, old)
        content = after.SerializeToString()
    with atomic_write(new) as file:
        file.write(content)
    if before == after:
        messages.note(f"{old} was in the current syntax already")
    messages.result(f"Wrote the upgraded {kind} to {new}")


def _is_solver(text: str) -> bool:
    """Whether a prototxt is a solver's, by its first field that only a solver or a net has.

    Parsing it as each in turn would report a mistake with the wrong one's error.
    """
    solver, net = (
        message.DESCRIPTOR.fields_by_name
        for message in (caffe_pb2.SolverParameter, caffe_pb2.NetParameter)
    )
    words = (match[1] for match in _WORD_OR_COMMENT.finditer(text) if match[1])
    return next((word in solver for word in words if (word in solver) != (word in net)), False)


def _upgrade_text(text: str, name: str) -> tuple[str, Message, Message]:
    if not _is_solver(text):
        net, source = parse_prototxt(text, caffe_pb2.NetParameter, name)
        return "net", net, upgrade_net(net, source)[0]
    solver, source = parse_prototxt(text, caffe_pb2.SolverParameter, name)
    before = caffe_pb2.SolverParameter()
    before.CopyFrom(solver)
    upgrade_solver(solver, source)
    nets = [(net, source.child("test_net_param", i)) for i, net in enumerate(solver.test_net_param)]
    for field in ("net_param", "train_net_param"):
        if solver.HasField(field):
            nets.append((getattr(solver, field), source.child(field)))
    for net, where in nets:
        net.CopyFrom(upgrade_net(net, where)[0])
    return "solver", before, solver


def _upgrade_weights(content: bytes, name: str) -> tuple[Message, Message]:
    read_caffemodel(name)  # for its errors, which say what the file is if it is not this
    try:
        net = caffe_pb2.NetParameter.FromString(content)
    except DecodeError:
        raise FormatError(
            f"{name!r} has layer settings that are not Caffe's, perhaps a fork's",
            fix="load it into its net, which needs no upgrade, and call net.save()",
        ) from None
    if not net.input_shape and not net.input_dim:
        net.ClearField("input")  # old caffemodels name their inputs, with no shapes
    return net, upgrade_net(net, Source.unknown(name))[0]
