"""Padding with a constant, or with elements from near the edge."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite.core.dtypes import BOOL, FLOAT64, is_float
from dragonlite.core.sizes import Dim, larger
from dragonlite.errors import ShapeError
from dragonlite.graph.checks import graph_function
from dragonlite.graph.op import as_dims, is_tensor
from dragonlite.graph.primitives.elementwise import TensorLike
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.primitives.views import Pad
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import clip, minimum, where
from dragonlite.ops.array import arange, full
from dragonlite.ops.settings import one_of


@graph_function
def pad(
    x: Tensor, pads: Sequence[Sequence[Dim]], mode: str = "constant", value: float = 0
) -> Tensor:
    """`pads` has (before, after) for each axis. `mode` is constant, reflect or edge."""
    one_of(mode, "mode", ("constant", "reflect", "edge"))
    pairs = [as_dims(pair, "pads") for pair in pads] if isinstance(pads, Sequence) else [()]
    if len(pairs) != x.ndim or any(len(pair) != 2 for pair in pairs):
        raise ShapeError(
            f"pads {pads} do not fit shape {x.shape}", fix="give (before, after) for each axis"
        )
    for amount in (amount for pair in pairs for amount in pair):
        require_at_least(amount, 0, "a pad is {}", amount, fix="to cut elements off, use a slice")
    shape = tuple(dim + sum(pair) for dim, pair in zip(x.shape, pairs, strict=True))
    if mode == "constant":
        padding = Pad(tuple(before for before, _ in pairs), shape)
        if value == 0:
            return padding(x)
        inside = padding(full(True, x.shape, BOOL))
        filler: TensorLike = value
        if not is_float(x.dtype) and (isinstance(value, float) or is_tensor(value)):
            # A float would promote `x` to float32, which rounds large integers.
            filler = (value if is_tensor(value) else full(value, (), FLOAT64)).astype(x.dtype)
        return where(inside, padding(x), filler).astype(x.dtype)
    for axis, (size, (before, _)) in enumerate(zip(x.shape, pairs, strict=True)):
        if shape[axis] != size:
            places, period = arange(shape[axis]) - before, larger(2 * size - 2, 1)
            folded = minimum(places % period, -places % period)
            x = take_unchecked(x, folded if mode == "reflect" else clip(places, 0, size - 1), axis)
    return x
