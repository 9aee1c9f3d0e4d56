"""Bottom-up attention (peteanderson80/bottom-up-attention), whose other layers are R-FCN's."""

from __future__ import annotations

import numpy as np

from dragonlite.caffe.catalog.dense import embed
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.graph.tensor import Tensor


@layer("Embed", bottoms=1, tops=1, constants=[0])
def embed_classes(ctx: LayerContext, words: Tensor) -> Tensor:
    """Embed, in which the embedding replaces the bottom's last axis if that has size 1."""
    drops = ctx.constant(lambda: np.array([words.shape[-1:] == (1,)], np.int64)).get_value().any()
    return embed(ctx, words.reshape(words.shape[:-1]) if drops else words)
