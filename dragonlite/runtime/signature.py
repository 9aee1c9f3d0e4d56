"""Which of an input's sizes a compiled graph takes as constants."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite.core.sizes import Shape, symbol

#: A shape with None for each size that is left to binding.
Pattern = tuple[int | None, ...]

_CHANNEL_AXIS = 1


class Signatures:
    """Chooses the pattern of each input's shape.

    Batch and spatial sizes are symbols. Channels are constants until they are seen to vary.
    """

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


def typical_shape(shape: tuple[int, ...], usual: tuple[int, ...] | None) -> tuple[int, ...]:
    """The shape to choose kernels for. Photos of many sizes share one, and so their compiled code.

    A size stays if it is small, round or the `usual` one. Others rise to 48, 64, 96, 128, 192...
    """

    def typical(axis: int, size: int) -> int:
        if size <= 32 or size % 32 == 0 or (usual and usual[axis : axis + 1] == (size,)):
            return size
        power = 1 << size.bit_length()
        return power * 3 // 4 if size <= power * 3 // 4 else power

    return tuple([typical(axis, size) for axis, size in enumerate(shape)])


def symbolic_shape(name: str, pattern: Pattern, shape: tuple[int, ...]) -> Shape:
    return tuple(
        symbol(f"{name}.shape[{axis}]", max(shape[axis], 1)) if dim is None else dim
        for axis, dim in enumerate(pattern)
    )
