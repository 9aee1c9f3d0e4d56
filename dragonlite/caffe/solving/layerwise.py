"""The forks' variants of SGD that give each parameter a rate of its own."""

from __future__ import annotations

from typing import Any

from dragonlite import ops
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.updaters import SGD


class _Layerwise(SGD):
    """SGD whose rate follows the ratio of the weights' norm to the gradient's, not `lr_mult`."""

    def __init__(self, base_lr: float, momentum: float, trust: float, **options: Any):
        super().__init__(base_lr, momentum, **options)
        self.trust = trust

    def _settings(self, iteration: int) -> list[float]:
        return [self.momentum, self.trust, self.base_lr, self.weight_decay]

    def _on_unread_rows(self) -> None:
        return None

    def _own_rate(self, rate: Tensor, w: Tensor, g: Tensor, settings: list[Tensor]) -> Tensor:
        w_norm, g_norm = (ops.sqrt((x * x).sum()) for x in (w, g))
        return self._from_norms(w_norm, g_norm, (w_norm > 0) & (g_norm > 0), *settings)

    def _from_norms(
        self, w_norm: Tensor, g_norm: Tensor, known: Tensor, *settings: Tensor
    ) -> Tensor:
        raise NotImplementedError


class Lars(_Layerwise):
    """Intel's `local_lr_auto`."""

    def _from_norms(
        self, w_norm: Tensor, g_norm: Tensor, known: Tensor, *settings: Tensor
    ) -> Tensor:
        _, trust, rate, decay = settings
        return rate * ops.where(known, trust * w_norm / (g_norm + decay * w_norm), 1)


class ScalingLarc(_Layerwise):
    """NVIDIA's `larc`, as on a GPU, where the gradient's norm is taken before the decay."""

    def _from_norms(
        self, w_norm: Tensor, g_norm: Tensor, known: Tensor, *settings: Tensor
    ) -> Tensor:
        momentum, trust, rate, _ = settings
        return self._combined(rate, ops.where(known, (1 - momentum) * trust * w_norm / g_norm, 1))

    def _combined(self, rate: Tensor, local: Tensor) -> Tensor:
        return rate * local


class ClippingLarc(ScalingLarc):
    """NVIDIA's `larc` with `larc_policy: "clip"`."""

    def _combined(self, rate: Tensor, local: Tensor) -> Tensor:
        return ops.minimum(rate, local)
