"""Layers that bring data in."""

from __future__ import annotations

from dragonlite.caffe.data import BatchSource, Hdf5Source, LmdbSource, MemorySource, Prefetcher
from dragonlite.caffe.layers.context import LayerContext
from dragonlite.caffe.layers.registry import layer
from dragonlite.graph.seeds import new_generator


@layer("Input", bottoms=0, tops=(1, None), kind="input")
def input_layer(ctx: LayerContext) -> list[tuple[int, ...]]:
    shapes = [tuple(shape.dim) for shape in ctx.proto.input_param.shape] or [(0,)]
    if len(shapes) not in (1, ctx.top_count):
        message = f"it has {len(shapes)} shapes for {ctx.top_count} tops"
        raise ctx.error(message, "input_param", "give one shape for all, or one for each")
    return shapes * ctx.top_count if len(shapes) == 1 else shapes


@layer("Data", bottoms=0, tops=(1, 2), kind="source")
def data(ctx: LayerContext) -> BatchSource:
    source = LmdbSource(ctx.proto, ctx.phase, new_generator())
    return Prefetcher(source, max(ctx.proto.data_param.prefetch, 1))


@layer("HDF5Data", bottoms=0, tops=(1, None), kind="source")
def hdf5_data(ctx: LayerContext) -> BatchSource:
    return Hdf5Source(ctx.proto, new_generator())


@layer("MemoryData", bottoms=0, tops=2, kind="source")
def memory_data(ctx: LayerContext) -> BatchSource:
    return MemorySource(ctx.proto)
