"""Which of an input's sizes a compiled graph takes as constants."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite.core.sizes import Shape, symbol

#: A shape with None for each size that is left to binding.
Pattern = tuple[int | None, ...]

_CHANNEL_AXIS = 1


class Signatures:
    """Batch and spatial sizes are symbols. Channels are constants until they are seen to vary."""

    def __init__(self) -> None:
        self._channels: dict[tuple[int, int], int | None] = {}

    def patterns(self, shapes: Sequence[tuple[int, ...]]) -> tuple[Pattern, ...]:
        patterns = []
        for position, shape in enumerate(shapes):
            pattern: list[int | None] = [None] * len(shape)
            if len(shape) > _CHANNEL_AXIS:
                key, channels = (position, len(shape)), shape[_CHANNEL_AXIS]
                if self._channels.setdefault(key, channels) != channels:
                    self._channels[key] = None
                pattern[_CHANNEL_AXIS] = self._channels[key]
            patterns.append(tuple(pattern))
        return tuple(patterns)


def symbolic_shape(name: str, pattern: Pattern, shape: tuple[int, ...]) -> Shape:
    return tuple(
        symbol(f"{name}.shape[{axis}]", max(shape[axis], 1)) if dim is None else dim
        for axis, dim in enumerate(pattern)
    )
