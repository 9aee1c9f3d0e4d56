"""Layers that normalise."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite import ops
from dragonlite.graph.checks import plain
from dragonlite.graph.primitives.window import Ints
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.layer import StandardLayer
from dragonlite.nn.model import Entry
from dragonlite.ops.settings import number, whole_number


class BatchNorm(StandardLayer):
    """`ops.batch_norm` along axis 1. `weight` and `bias` train; `mean` and `variance` follow."""

    def __init__(
        self, channels: int, momentum: float = 0.9, eps: float = 1e-5, name: str | None = None
    ):
        self.momentum, self.eps = number(momentum, "momentum", 0, 1), number(eps, "eps", 0)
        shape = (whole_number(channels, "channels", 1),)
        self.weight = self._variable("weight", shape, name).Constant(1)
        self.bias = self._variable("bias", shape, name).Constant(0)
        self.mean = self._variable("mean", shape, name).Constant(0)
        self.variance = self._variable("variance", shape, name).Constant(1)
        self.mean.trainable = self.variance.trainable = False

    def build(self, x: Tensor) -> Tensor:
        state = self.mean, self.variance, self.weight, self.bias
        return ops.batch_norm(x, *state, momentum=self.momentum, eps=self.eps)

    def _entries(self) -> dict[str, Entry]:
        keys = {"mean": "running_mean", "variance": "running_var"}
        own = {keys.get(key, key): entry for key, entry in super()._entries().items()}
        return own | {"num_batches_tracked": Entry(None)}


def _last_sizes(shape: Ints) -> tuple[int, ...]:
    sizes = shape if isinstance(shape := plain(shape), Sequence) else (shape,)
    return tuple(whole_number(size, "a normalised size", 1) for size in sizes)


class LayerNorm(StandardLayer):
    """`ops.layer_norm` over the last axes, which have this `shape`."""

    def __init__(self, shape: Ints, eps: float = 1e-5, bias: bool = True, name: str | None = None):
        self.eps, sizes = number(eps, "eps", 0), _last_sizes(shape)
        self.weight = self._variable("weight", sizes, name).Constant(1)
        self.bias = self._variable("bias", sizes, name).Constant(0) if bias else None

    def build(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, -self.weight.ndim, self.eps)


class RMSNorm(StandardLayer):
    """`ops.rms_norm` over the last axes, which have this `shape`."""

    def __init__(self, shape: Ints, eps: float = 1e-6, name: str | None = None):
        self.eps = number(eps, "eps", 0)
        self.weight = self._variable("weight", _last_sizes(shape), name).Constant(1)

    def build(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, -self.weight.ndim, self.eps)


class GroupNorm(StandardLayer):
    def __init__(self, group: int, channels: int, eps: float = 1e-5, name: str | None = None):
        self.group, self.eps = whole_number(group, "group", 1), number(eps, "eps", 0)
        shape = (whole_number(channels, "channels", 1),)
        self.weight = self._variable("weight", shape, name).Constant(1)
        self.bias = self._variable("bias", shape, name).Constant(0)

    def build(self, x: Tensor) -> Tensor:
        return ops.group_norm(x, self.group, self.weight, self.bias, self.eps)
