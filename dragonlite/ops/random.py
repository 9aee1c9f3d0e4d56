"""Random streams, uniform draws from them, and dropout."""

from __future__ import annotations

from dragonlite.core.dtypes import UINT32
from dragonlite.core.sizes import Shape, product
from dragonlite.errors import GraphError
from dragonlite.graph.calls import modal
from dragonlite.graph.checks import require_tensor
from dragonlite.graph.deferred import defer
from dragonlite.graph.primitives.random import RandomUniform
from dragonlite.graph.scopes import current_origin, current_phase
from dragonlite.graph.seeds import new_stream
from dragonlite.graph.state import with_update
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import where
from dragonlite.ops.array import arange, element
from dragonlite.ops.settings import number

# What `substream` adds to the key and the counter, for each number.
_STREAM_GAP = 2**27


def advanced(stream: Tensor) -> Tensor:
    """The state that follows `stream`'s: the same key and the next counter."""
    return stream + arange(2).astype(UINT32)


def new_random_stream() -> Tensor:
    """A stream for a scripted operator. Each call of a function that draws from it advances it."""
    stream = Tensor.leaf((2,), UINT32, new_stream())
    return with_update(stream, stream, advanced(stream))


def substream(stream: Tensor, number: int) -> Tensor:
    """A stream that draws other numbers than `stream` does, or one with another `number`."""
    return stream + (number * _STREAM_GAP + number // 32) % 2**32


def uniform(stream: Tensor, shape: Shape, draw: int = 0) -> Tensor:
    """Numbers in [0, 1) from the state of `stream`. Each value of `draw` gives independent ones."""
    count = product(shape)
    positions = arange(count).reshape(shape)
    positions = (positions + draw * count if draw else positions).astype(UINT32)
    return RandomUniform()(element(stream, 0), element(stream, 1), positions)


def drop(x: Tensor, ratio: float, stream: Tensor) -> Tensor:
    return where(uniform(stream, x.shape) >= ratio, x * (1 / (1 - ratio)), 0)


def drops(x: Tensor, ratio: float) -> bool:
    """Whether dropout has anything to drop, in this phase and at this ratio."""
    require_tensor(x, "what is dropped")
    if not 0 <= number(ratio, "the ratio") < 1:
        fix = "make it at least 0 and below 1"
        raise GraphError(f"the drop ratio is {ratio}", origin=current_origin(), fix=fix)
    return ratio > 0 and current_phase() != "TEST"


@modal
def dropout(x: Tensor, ratio: float = 0.5) -> Tensor:
    """Zero a share `ratio` of the elements and scale up the rest. It does nothing in TEST."""
    if not drops(x, ratio):
        return x
    stream = new_random_stream()
    return drop(x, ratio, stream) if x.spec else defer(drop, x, ratio, stream)
