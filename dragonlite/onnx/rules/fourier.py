"""ONNX's Fourier transforms, which are read as matrix products."""

from __future__ import annotations

import math

from dragonlite import ops
from dragonlite.core.dtypes import FLOAT64
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.reader import Node, reads
from dragonlite.ops.array import arange


def _transformed(x: Tensor, length: int, count: int, inverse: bool) -> Tensor:
    """The first `count` terms of the Fourier transform of (..., samples, 1 or 2), as a product."""
    turns = arange(x.shape[-2])[:, None] * arange(count) % length
    angles = turns.astype(FLOAT64) * ((1 if inverse else -1) * math.tau / length)
    cos, sin = ops.cos(angles).astype(x.dtype), ops.sin(angles).astype(x.dtype)
    parts = [x[..., 0] @ cos, x[..., 0] @ sin]
    if x.shape[-1] == 2:
        parts = [parts[0] - x[..., 1] @ sin, parts[1] + x[..., 1] @ cos]
    return ops.stack(parts, -1) / (length if inverse else 1)


@reads("DFT")
def _read_dft(
    n: Node,
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    place = n.number((1 if n.version < 20 else -2) if axis is None else axis)
    x, halved = x.swapaxes(place, -2), bool(inverse and onesided)
    natural = 2 * (x.shape[-2] - 1) if halved else x.shape[-2]
    size = n.fixed_size(natural) if length is None else n.number(length)
    if halved:  # each term stands for its conjugate too
        x = x[..., : size // 2 + 1, :]
        twice = ops.not_equal(arange(x.shape[-2]) * 2 % size, 0)[:, None]
        signal = _transformed(ops.where(twice, x * 2, x), size, size, True)
        return signal[..., :1].swapaxes(place, -2)
    count = size // 2 + 1 if onesided else size
    return _transformed(x[..., :size, :], size, count, bool(inverse)).swapaxes(place, -2)


@reads("STFT")
def _read_stft(
    n: Node,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    natural = x.shape[1] if window is None else window.shape[0]
    size = n.fixed_size(natural) if length is None else n.number(length)
    hop = n.number(step)
    frames = take_unchecked(
        x, arange((x.shape[1] - size) // hop + 1)[:, None] * hop + arange(size), 1
    )
    frames = frames if window is None else frames * window[:, None]
    return _transformed(frames, size, size // 2 + 1 if onesided else size, False)
