"""Reading and checking a solver's prototxt, and finding its nets."""

from __future__ import annotations

import copy
import os
from pathlib import Path

from dragonlite.base.files import StrPath
from dragonlite.caffe.engine.reading import read_definition
from dragonlite.caffe.formats.definition import NetDefinition, define, state_for
from dragonlite.caffe.formats.prototxt import read_prototxt
from dragonlite.caffe.formats.upgrade import upgrade_solver
from dragonlite.errors import NetError, blaming, caution, warn
from dragonlite.proto import Message, caffe_pb2

_TRAIN_FIELDS = ("net", "net_param", "train_net", "train_net_param")
_READ_ONCE = (
    *(*_TRAIN_FIELDS, "test_net", "test_net_param", "train_state", "test_state"),
    *("type", "solver_type", "random_seed", "weights"),
    *("larc", "larc_policy", "local_lr_auto", "sparse_mode", "ignore_shape_mismatch"),
)
# The forks' fields that take one of a few words.
_CHOICES = {
    "eval_type": ("classification", "detection"),
    "ap_version": ("11point", "101point", "MaxIntegral", "Integral"),
    "larc_policy": ("scale", "clip"),
    "momentum_policy": ("fixed", "poly", "opt"),
    "weight_decay_policy": ("fixed", "poly"),
}


class SolverSettings:
    """A solver's prototxt, upgraded and checked, with the line of each field."""

    def __init__(self, path: StrPath):
        self.path = os.fspath(path)
        self.proto, self.source = read_prototxt(path, caffe_pb2.SolverParameter)
        upgrade_solver(self.proto, self.source)
        self._check()
        self._taken: Message = None
        if self.proto.test_and_snapshot_last_epochs:
            where = self.source.child("test_and_snapshot_last_epochs").origin()
            problem = f"{where}: NVIDIA's test_and_snapshot_last_epochs has no effect"
            warn(problem, "`--keep_best` keeps the snapshot with the best test")

    def has_changed(self) -> bool:
        """Whether `proto` has changed since `note_taken`.

        Raises if the change is to a field that is read only when the solver is made.
        """
        if self._taken == self.proto:
            return False
        for name in _READ_ONCE if self._taken else ():
            self.require(
                getattr(self._taken, name) == getattr(self.proto, name),
                name,
                f"{name} cannot change once the solver is made",
                "set it back; change the prototxt, and make another solver",
            )
        self._check()
        return True

    def note_taken(self) -> None:
        """Remember `proto` as the solver has now applied it, for `has_changed`."""
        self._taken = copy.deepcopy(self.proto)

    def _check(self) -> None:
        for name in ("iter_size", "average_loss"):
            self.require(
                getattr(self.proto, name) >= 1, name, f"{name} is below 1", "make it 1 or more"
            )
        for name, choices in _CHOICES.items():
            value, fix = getattr(self.proto, name), f"use one of {', '.join(choices)}"
            self.require(value in choices, name, f"unknown {name} {value!r}", fix)
        prunes = self.proto.sparse_mode and self.proto.sparsity_target > 0
        message = "sparsity_step_iter is below 1"
        self.require(
            not prunes or self.proto.sparsity_step_iter >= 1,
            "sparsity_step_iter",
            message,
            "make it 1 or more",
        )

    def error(self, field: str, message: str, fix: str | None) -> NetError:
        return NetError(message, origin=self.source.child(field).origin(), fix=fix)

    def require(self, condition: bool, field: str, message: str, fix: str) -> None:
        if not condition:
            raise self.error(field, message, fix)

    @property
    def type(self) -> str:
        return str(self.proto.type)

    @property
    def snapshot_prefix(self) -> str:
        """The start of the snapshots' paths.

        With no `snapshot_prefix` it is the solver file's path, less its ending. If the prefix is a
        folder, the snapshots in it take the solver file's name.
        """
        prefix, solver = self.proto.snapshot_prefix, Path(self.path)
        if not prefix:
            return str(solver.with_suffix(""))
        return os.path.join(prefix, solver.stem) if os.path.isdir(prefix) else str(prefix)

    def train_net(self) -> NetDefinition:
        given = [name for name in _TRAIN_FIELDS if self.proto.HasField(name)]
        message = f"the solver names {len(given)} nets to train"
        self.require(
            len(given) == 1, (*given, "")[-1], message, f"set one of {', '.join(_TRAIN_FIELDS)}"
        )
        return self._definition(given[0], None, caffe_pb2.TRAIN, self.proto.train_state)

    def test_nets(self) -> list[NetDefinition]:
        p = self.proto
        fields: list[tuple[str, int | None]] = [
            (name, index)
            for name in ("test_net_param", "test_net")
            for index in range(len(getattr(p, name)))
        ]
        for name in ("net", "net_param"):
            fields += [(name, None)] * (len(p.test_iter) - len(fields)) * p.HasField(name)
        if p.test_iter and not fields:  # Caffe before 1.0 ignores it
            problem = self.error("test_iter", "test_iter is ignored", "name a test_net to test")
            caution(str(problem))
            return []
        message = f"there are {len(fields)} test nets"
        self.require(
            len(p.test_iter) == len(fields), "test_iter", message, "give one test_iter for each"
        )
        self.require(
            len(p.test_state) in (0, len(fields)),
            "test_state",
            message,
            "give one test_state for each, or none",
        )
        self.require(
            not fields or p.test_interval > 0, "test_interval", message, "set test_interval above 0"
        )
        states = p.test_state or [caffe_pb2.NetState()] * len(fields)
        return [
            self._definition(*field, caffe_pb2.TEST, state)
            for field, state in zip(fields, states, strict=True)
        ]

    def _definition(
        self, field: str, index: int | None, phase: int, overrides: Message
    ) -> NetDefinition:
        value = getattr(self.proto, field) if index is None else getattr(self.proto, field)[index]
        source = self.source.child(field, index or 0)
        if isinstance(value, str):
            with blaming(source.origin()):
                stated = {
                    f.name: list(x) if f.name == "stage" else x for f, x in overrides.ListFields()
                }
                return read_definition(value, phase, stated)
        return define(value, source, state_for(value, phase, overrides))
