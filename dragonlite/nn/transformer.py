"""Attention with several heads, its cache, and a transformer's block."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dragonlite import ops
from dragonlite.core.dtypes import BOOL
from dragonlite.core.sizes import constant_shape
from dragonlite.errors import ArgumentError
from dragonlite.graph.checks import CheckedIndices, graph_function
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.scopes import current_origin
from dragonlite.graph.state import with_update
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.layer import StandardLayer
from dragonlite.nn.layers import Linear
from dragonlite.nn.model import Model
from dragonlite.nn.norms import LayerNorm
from dragonlite.ops.settings import number, whole_number


class KeyValueCache:
    """The keys and values seen so far of `batch` sequences, each of up to `capacity` tokens.

    Each call of a function that uses it adds its tokens, so the next attends to those too. Give
    the same cache to every layer of a model.
    """

    def __init__(self, capacity: int, batch: int = 1):
        self._capacity, self._batch = (
            whole_number(capacity, "capacity", 1),
            whole_number(batch, "batch", 1),
        )
        self._length = Tensor.of(np.int64(0))
        self._stores: dict[Model, list[Tensor]] = {}

    @property
    def length(self) -> int:
        """How many tokens of each sequence it holds."""
        return int(self._length.get_value())

    def reset(self) -> None:
        """Empty the cache, to begin other sequences."""
        for x in (self._length, *itertools.chain(*self._stores.values())):
            x._held().zero()

    def positions(self, tokens: Tensor) -> Tensor:
        """The position in its sequence of each of the new (batch, length, ...) `tokens`."""
        places: Tensor = _positions(tokens, self._length, self._capacity)
        return places

    def _extended(self, layer: Model, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's cached keys and values, with these (batch, heads, length, width) added."""
        batch, heads, count, width = keys.shape
        message = f"a batch of {{}} does not fit a cache for {self._batch}"
        require_equal(batch, self._batch, message, batch, fix="give the cache that batch")
        if layer not in self._stores:
            shape = constant_shape((self._batch, heads, self._capacity, width))
            self._stores[layer] = [Tensor.of(np.zeros(shape, keys.dtype)) for _ in range(2)]
        offsets = ops.arange(self._capacity) - self._length
        is_new, extended = ((offsets >= 0) & (offsets < count))[:, None], []
        for store, new in zip(self._stores[layer], (keys, values), strict=True):
            whole = ops.where(is_new, take_unchecked(new, offsets, 2), store)
            extended.append(with_update(whole, store, whole))
        if layer is next(iter(self._stores)):  # the others read the length as it was, too
            extended[0] = with_update(extended[0], self._length, self._length + count)
        return extended[0], extended[1]


@graph_function
def _positions(tokens: Tensor, length: Tensor, capacity: int) -> Tensor:
    fix = "reset the cache, or give it a larger capacity"
    check = CheckedIndices(capacity, None, "position", "places in the cache", fix)
    return check(ops.arange(tokens.shape[1]) + length)


class MultiheadAttention(StandardLayer):
    """Attention over (batch, length, width) sequences, with PyTorch's weights."""

    def __init__(
        self, width: int, heads: int, dropout: float = 0, bias: bool = True, name: str | None = None
    ):
        self.width, self.heads = whole_number(width, "width", 1), whole_number(heads, "heads", 1)
        self.dropout = number(dropout, "dropout", 0, 1)
        if width % heads:
            message, fix = (
                f"a width of {width} cannot be split into {heads} heads",
                "make them divide it",
            )
            raise ArgumentError(message, origin=current_origin(), fix=fix)
        self.in_proj_weight = self._variable(
            "in_proj_weight", (3 * width, width), name
        ).GlorotUniform(mode="average")
        self.in_proj_bias = (
            self._variable("in_proj_bias", (3 * width,), name).Constant(0) if bias else None
        )
        self.out_proj = Linear(width, width, bias, name and f"{name}/out_proj")

    def build(
        self,
        x: Tensor,
        keys: Tensor | None = None,
        values: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        causal: bool = False,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """`x` attends to `keys`, which are by default itself, and takes their `values`.

        `mask` and `causal` are those of `ops.attention`. With a `cache`, the keys are its
        `capacity` places.
        """
        if cache is not None and not (keys is None and values is None):
            message = "a cache is for a sequence that attends to itself"
            raise ArgumentError(message, origin=current_origin(), fix="leave it out of this call")
        keys = x if keys is None else keys
        seen = _attended(self, x, keys, keys if values is None else values, mask, causal, cache)
        y: Tensor = self.out_proj(seen)
        return y

    def _projected(self, x: Tensor, first: int, count: int) -> list[Tensor]:
        """Project `x` to `count` of (queries, keys, values), starting from the one at `first`.

        Each has the shape (batch, heads, length, width).
        """
        require_equal(x.ndim, 3, "attention needs (batch, length, width), got shape {}", x.shape)
        rows = slice(first * self.width, (first + count) * self.width)
        bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
        mixed = ops.fully_connected(x, self.in_proj_weight[rows], bias, 2)
        by_head = mixed.reshape(*x.shape[:2], count, self.heads, self.width // self.heads)
        return [by_head[:, :, index].transpose(0, 2, 1, 3) for index in range(count)]


@graph_function
def _attended(
    layer: MultiheadAttention,
    x: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    causal: bool,
    cache: KeyValueCache | None,
) -> Tensor:
    if x is keys is values:
        q, k, v = layer._projected(x, 0, 3)
    else:
        q, k, v = (
            layer._projected(each, index, 1)[0] for index, each in enumerate((x, keys, values))
        )
    if cache is not None:
        (k, v), places = cache._extended(layer, k, v), cache.positions(x)
        seen = ops.arange(k.shape[2]) <= (places[:, None] if causal else places.max())
        if mask is not None:
            seen = seen & mask if mask.dtype == BOOL else ops.where(seen, mask, -math.inf)
        mask, causal = seen, False
    return (
        ops.attention(q, k, v, mask, causal, dropout=layer.dropout)
        .transpose(0, 2, 1, 3)
        .reshape(x.shape)
    )


class TransformerBlock(StandardLayer):
    """Self-attention and then two dense layers, each with its normalisation and its shortcut.

    It has the weights of PyTorch's TransformerEncoderLayer, and by default the form of GPT's.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        hidden_size: int | None = None,
        dropout: float = 0,
        activation: Callable[[Tensor], Tensor] = ops.gelu,
        norm_first: bool = True,
        eps: float = 1e-5,
    ):
        hidden_size = 4 * width if hidden_size is None else hidden_size
        self.self_attn = MultiheadAttention(width, heads, dropout)
        self.linear1, self.linear2 = Linear(width, hidden_size), Linear(hidden_size, width)
        self.norm1, self.norm2 = LayerNorm(width, eps), LayerNorm(width, eps)
        self.dropout, self.activation, self.norm_first = dropout, activation, norm_first

    def build(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        causal: bool = False,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        def attend(x: Tensor) -> Any:
            return self.self_attn(x, mask=mask, causal=causal, cache=cache)

        def feed_forward(x: Tensor) -> Any:
            return self.linear2(ops.dropout(self.activation(self.linear1(x)), self.dropout))

        for part, norm in (attend, self.norm1), (feed_forward, self.norm2):
            x = x + ops.dropout(part(norm(x) if self.norm_first else x), self.dropout)
            x = x if self.norm_first else norm(x)
        return x
