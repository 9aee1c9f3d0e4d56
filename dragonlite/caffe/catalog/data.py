"""Layers that bring data in, or write it out."""

from __future__ import annotations

import math

from dragonlite.base.limits import require_memory
from dragonlite.caffe.catalog.dummy import DummyData
from dragonlite.caffe.catalog.hdf5_output import Hdf5Output
from dragonlite.caffe.data import (
    BatchSource,
    DatabaseSource,
    Hdf5Source,
    ImageFileSource,
    MemorySource,
    Prefetcher,
    WindowSource,
)
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.formats.upgrade.v1 import TRANSFORM_FIELDS
from dragonlite.errors import LimitError, caution
from dragonlite.graph.seeds import new_generator

_MAX_PREFETCH = 256  # reading further ahead changes no result, and gains nothing


@layer("Input", bottoms=0, tops=(1, None), kind="input")
def input_layer(ctx: LayerContext) -> list[tuple[int, ...]]:
    shapes = [tuple(shape.dim) for shape in ctx.proto.input_param.shape] or [(0,)]
    if len(shapes) not in (1, ctx.top_count):
        message = f"it has {len(shapes)} shapes for {ctx.top_count} tops"
        raise ctx.error(message, "input_param", "give one shape for all, or one for each")
    return shapes * ctx.top_count if len(shapes) == 1 else shapes


def read_ahead(ctx: LayerContext, source: BatchSource) -> BatchSource:
    """Put `source` behind a prefetcher. As in Caffe, its depth is always in data_param."""
    depth = min(ctx.proto.data_param.prefetch, _MAX_PREFETCH)
    # The thread starts to read at once. One more batch is being made, and one is in the tops.
    nbytes = 4 * (depth + 2) * sum(map(math.prod, source.shapes))
    try:
        what = f"{depth + 2} batches of shape {source.shapes[0]}"
        require_memory(nbytes, what, "lower batch_size, or prefetch in data_param")
    except LimitError:
        source.close()
        raise
    return Prefetcher(source, depth)


def _warn_if_misplaced(ctx: LayerContext, block: str, fields: tuple[str, ...], owner: str) -> None:
    """Warn of each of `fields` that is set in `block`, where it has no effect.

    Caffe silently ignores them there, and published weights were trained that way.
    """
    settings = getattr(ctx.proto, block)
    for field in fields:
        if settings.HasField(field):
            message = f"{field} has no effect in {block}, as in Caffe; it belongs in {owner}"
            caution(str(ctx.error(message, f"{block}.{field}")))


@layer("Data", bottoms=0, tops=(1, 2), kind="source", source_block="data_param")
def data(ctx: LayerContext) -> BatchSource:
    _warn_if_misplaced(ctx, "data_param", TRANSFORM_FIELDS, "transform_param")
    return read_ahead(ctx, DatabaseSource(ctx.proto, ctx.phase, new_generator()))


@layer("ImageData", bottoms=0, tops=2, kind="source", source_block="image_data_param")
def image_data(ctx: LayerContext) -> BatchSource:
    _warn_if_misplaced(ctx, "image_data_param", TRANSFORM_FIELDS, "transform_param")
    return read_ahead(ctx, ImageFileSource(ctx.proto, ctx.phase, new_generator()))


@layer("WindowData", bottoms=0, tops=2, kind="source", source_block="window_data_param")
def window_data(ctx: LayerContext) -> BatchSource:
    others = tuple(field for field in TRANSFORM_FIELDS if field != "scale")
    _warn_if_misplaced(ctx, "window_data_param", others, "transform_param")
    _warn_if_misplaced(ctx, "transform_param", ("scale",), "window_data_param")
    return read_ahead(ctx, WindowSource(ctx.proto, new_generator()))


@layer("DummyData", bottoms=0, tops=(1, None), kind="host", synthetic=True)
def dummy_data(ctx: LayerContext) -> DummyData:
    stream = ctx.random_stream().storage
    assert stream is not None
    return DummyData(ctx.proto, stream)


@layer("HDF5Output", bottoms=2, tops=0, kind="host")
def hdf5_output(ctx: LayerContext) -> Hdf5Output:
    return Hdf5Output(ctx.proto)


@layer("HDF5Data", bottoms=0, tops=(1, None), kind="source", source_block="hdf5_data_param")
def hdf5_data(ctx: LayerContext) -> BatchSource:
    return Hdf5Source(ctx.proto, new_generator())


@layer("MemoryData", bottoms=0, tops=2, kind="source")
def memory_data(ctx: LayerContext) -> BatchSource:
    return MemorySource(ctx.proto)
