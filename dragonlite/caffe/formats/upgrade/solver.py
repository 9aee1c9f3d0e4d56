"""Solvers that name their rule with the `solver_type` enum."""

from __future__ import annotations

from dragonlite.caffe.formats.prototxt import Source
from dragonlite.caffe.formats.upgrade.located import Located
from dragonlite.errors import NetError
from dragonlite.proto import Message

_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")  # by the enum's number


def upgrade_solver(message: Message, source: Source) -> None:
    """Replace `solver_type` with `type`, in place."""
    if not message.HasField("solver_type"):
        return
    where = source.child("solver_type")
    if message.HasField("type"):
        raise NetError(
            "the solver has both type and the older solver_type",
            origin=where.origin(),
            fix="remove solver_type",
        )
    solver = Located(message, source)
    solver.put("type", _TYPES[message.solver_type], where)
    solver.clear("solver_type")
