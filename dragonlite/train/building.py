"""Models and devices from a script's settings."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

from dragonlite import ops
from dragonlite.errors import ArgumentError, DTypeError
from dragonlite.graph.scopes import Device
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.model import Model
from dragonlite.ops.settings import one_of, whole_number

_T = TypeVar("_T")

_DEVICE = re.compile(r"(cpu|gpu|cuda|reference)(?::?([0-9]+))?")

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "leaky": functools.partial(ops.relu, negative_slope=0.1),
    "relu": ops.relu,
    "sigmoid": ops.sigmoid,
    "tanh": ops.tanh,
    "softrelu": ops.softplus,
    "softsign": lambda x: x / (1 + abs(x)),
}


def get_activation(act: str | Callable[..., Any] | None) -> Callable[..., Any]:
    """The function with this name. None gives the identity, and anything else gives itself."""
    if act is None:
        return lambda x: x
    if isinstance(act, str):
        return _ACTIVATIONS[one_of(act, "activation", list(_ACTIVATIONS))]
    return act


def repeat_module(module: Callable[..., _T], *args: Any, n: int = 1, **kwargs: Any) -> list[_T]:
    """`n` of `module(*args, **kwargs)`, each with weights and names of its own."""
    if isinstance(module, Model) or not callable(module):
        raise DTypeError(
            f"repeat_module needs a class or a function, not a {type(module).__name__} object",
            fix="give the arguments after it, as in repeat_module(nn.Dense, 8, 8, n=3)",
        )
    return [module(*args, **kwargs) for _ in range(whole_number(n, "n", 0))]


def parse_ctx(ctx_args: str) -> list[Device]:
    """The devices in a text such as "gpu0,gpu1", for `device_scope(device.kind, device.index)`."""
    devices = []
    for word in re.split(r"\s*,\s*|\s+", str(ctx_args).strip()):
        if not (match := _DEVICE.fullmatch(word.lower())):
            raise ArgumentError(
                f"{word!r} in {ctx_args!r} is not a device",
                fix="list devices with commas between, as in 'cpu' or 'gpu0,gpu1'",
            )
        devices.append(Device.named(match[1], int(match[2] or 0)))
    return devices
