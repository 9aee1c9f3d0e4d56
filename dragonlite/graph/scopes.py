"""What a `with` block says about the tensors made inside it: name, device, mode and origin."""

from __future__ import annotations

import functools
import operator
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from dragonlite.errors import PACKAGE, ArgumentError, DeviceError, GraphError, Origin

_T = TypeVar("_T")
_DEVICE_KINDS = {"cpu": "cpu", "gpu": "gpu", "cuda": "gpu", "reference": "reference"}
#: How products and convolutions may round, from the strictest to the loosest.
PRECISIONS = ("exact", "float32", "tf32", "float16", "bfloat16")


class Device(NamedTuple):
    """Where a graph runs: "cpu", "gpu" or "reference", and for a GPU its number."""

    kind: str
    index: int = 0  # type: ignore[assignment]

    @classmethod
    def named(cls, kind: str, index: int = 0) -> Device:
        known = _DEVICE_KINDS.get(str(kind).lower())
        if known is None:
            raise DeviceError(f"unknown device {kind!r}", fix="use 'cpu', 'gpu' or 'reference'")
        return cls(known, operator.index(index) if known == "gpu" else 0)

    @classmethod
    def default(cls) -> Device:
        """The CPU, unless DRAGONLITE_DEVICE names another, such as `gpu:1`."""
        return _default_device(os.environ.get("DRAGONLITE_DEVICE") or "cpu")


@functools.cache
def _default_device(text: str) -> Device:
    kind, _, index = text.partition(":")
    if kind.lower() not in _DEVICE_KINDS or not (index or "0").isdecimal():
        raise DeviceError(
            f"DRAGONLITE_DEVICE is {text!r}", fix="set it to cpu, gpu, gpu:N or reference"
        )
    return Device.named(kind, int(index or 0))


@dataclass(frozen=True)
class Mode:
    """The settings under which one call builds different graphs. None leaves a choice open."""

    phase: str | None = None
    #: True makes batch normalisation use its stored statistics; False makes it follow the phase.
    frozen_statistics: bool | None = None
    #: One of `PRECISIONS`. If it stays open, the back end chooses.
    precision: str | None = None

    def over(self, other: Mode) -> Mode:
        """This mode, with its open choices taken from `other`."""
        frozen = self.frozen_statistics
        return Mode(
            self.phase or other.phase,
            other.frozen_statistics if frozen is None else frozen,
            self.precision or other.precision,
        )


_prefix: ContextVar[str] = ContextVar("name scope", default="")
_device: ContextVar[Device | None] = ContextVar("device scope", default=None)
_mode: ContextVar[Mode] = ContextVar("mode", default=Mode())  # noqa: B039
_recompute: ContextVar[bool | None] = ContextVar("recompute scope", default=None)
_origin: ContextVar[Origin | None] = ContextVar("origin scope", default=None)


@contextmanager
def setting(variable: ContextVar[_T], value: _T) -> Iterator[_T]:
    """Give a context variable this value for the length of a `with` block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def name_scope(name: str) -> AbstractContextManager[str]:
    """Put `name/` before the names of the tensors declared in the block. Scopes nest."""
    name = name.strip("/")
    return setting(_prefix, f"{_prefix.get()}{name}/" if name else _prefix.get())


def device_scope(kind: str, index: int = 0) -> AbstractContextManager[Device | None]:
    """Run what is built in the block on "cpu", "gpu" or "reference" (NumPy)."""
    return setting(_device, Device.named(kind, index))


def phase_scope(phase: str) -> AbstractContextManager[Mode]:
    """Build the block's operators for "TRAIN" (the default) or "TEST".

    A function made in the block gives this phase to the operators that were built without one.
    """
    if str(phase).upper() not in ("TRAIN", "TEST"):
        raise GraphError(f"unknown phase {phase!r}", fix="use 'TRAIN' or 'TEST'")
    return mode_scope(Mode(phase.upper()))


def precision_scope(precision: str) -> AbstractContextManager[Mode]:
    """Build the block's products and convolutions in one of `PRECISIONS`.

    A net keeps the precision of the block that it is made in, and so does a function for the
    operators that were built without one.
    """
    return mode_scope(Mode(precision=checked_precision(precision)))


def recompute_scope(recompute: bool = True) -> AbstractContextManager[bool | None]:
    """Nets and functions that are made in the block train in less memory, and take longer.

    Their backward pass computes most activations again. The results keep their bits.
    """
    return setting(_recompute, bool(recompute))


def checked_precision(name: object, what: str = "the precision") -> str:
    """`name`, which must be one of `PRECISIONS`. `what` is where the user gave it."""
    if isinstance(name, str) and name in PRECISIONS:
        return name
    fix = f"use one of {', '.join(PRECISIONS)}"
    if str(name) == "int8":
        fix = "int8 needs calibration: use dragonlite.quantize, or the quantize command"
    raise ArgumentError(f"{what} is {name!r}, which is unknown", fix=fix)


def mode_scope(mode: Mode) -> AbstractContextManager[Mode]:
    return setting(_mode, mode.over(_mode.get()))


def recorded_mode_scope(mode: Mode) -> AbstractContextManager[Mode]:
    """`mode_scope` for a graph that is built long after the user made its net or function.

    Only the recorded precision counts, and not that of a scope which is open by then.
    """
    return setting(_mode, replace(mode.over(_mode.get()), precision=mode.precision))


def origin_scope(origin: Origin | None) -> AbstractContextManager[Origin | None]:
    """Say where the block's tensors come from, in place of the calling Python line."""
    return setting(_origin, origin or Origin())


def current_prefix() -> str:
    return _prefix.get()


def current_device() -> Device | None:
    return _device.get()


def current_mode() -> Mode:
    return _mode.get()


def current_phase() -> str:
    return _mode.get().phase or "TRAIN"


def chosen_precision() -> str | None:
    """The precision for a net or function made now: the scope's, or else DRAGONLITE_PRECISION."""
    if precision := _mode.get().precision:
        return precision
    text = os.environ.get("DRAGONLITE_PRECISION")
    return checked_precision(text, "DRAGONLITE_PRECISION") if text else None


def chooses_to_recompute() -> bool:
    """For a net or function made now: the scope's choice, or else DRAGONLITE_RECOMPUTE's."""
    if (choice := _recompute.get()) is not None:
        return choice
    if (text := os.environ.get("DRAGONLITE_RECOMPUTE") or "0") not in ("0", "1"):
        raise ArgumentError(f"DRAGONLITE_RECOMPUTE is {text!r}", fix="set it to 0 or 1")
    return text == "1"


def current_origin() -> Origin | None:
    """The scope's origin, or else the innermost line of the user's code on the stack."""
    if origin := _origin.get():
        return origin
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith(PACKAGE):
        if frame.f_back is None:
            return None
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno)
