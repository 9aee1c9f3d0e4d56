"""Runs just the layers that lead to what is asked for, fused between the host layers."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dragonlite.backends.base import Backend
from dragonlite.caffe.engine.assembly import Assembly
from dragonlite.caffe.engine.fused import FusedPass
from dragonlite.caffe.engine.layer import InputLayer, Layer
from dragonlite.caffe.engine.layer_mode import GraphLayer
from dragonlite.caffe.engine.registry import LayerType
from dragonlite.caffe.engine.transfer import load_embedded_weights
from dragonlite.caffe.formats.definition import LayerSpec, NetDefinition
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.errors import NetError
from dragonlite.graph.workspace import Workspace

_KEPT_PLANS = 32
_NOTHING: frozenset[Storage] = frozenset()


class Plan(NamedTuple):
    #: Each stage, after the place of its first layer.
    stages: list[tuple[int, Layer | FusedPass]]
    inputs: list[str]
    #: The places of the layers that run.
    places: frozenset[int]
    #: For each layer that was asked for, its tops.
    results: list[list[Storage]]

    def run(self, backend: Backend) -> list[tuple[int, int]]:
        """Gives each stage's place and nanoseconds."""
        times, start = [], time.perf_counter_ns()
        for place, stage in self.stages:
            if isinstance(stage, FusedPass):
                stage.run(backend, _NOTHING)
            else:
                stage.forward(backend)
            end = time.perf_counter_ns()
            times.append((place, end - start))
            start = end
        return times


class Engine:
    """A layer's place counts neither the inputs nor the automatic Splits."""

    def __init__(self, definition: NetDefinition, types: Callable[[LayerSpec], LayerType]):
        net = Assembly(definition, Workspace(definition.name), types)
        load_embedded_weights(net.layers)
        self.inputs = {blob.name: blob.data_storage for blob in net.inputs}
        self.layers = [x for x in net.layers if not (x.spec.automatic or isinstance(x, InputLayer))]
        self.plan = functools.lru_cache(_KEPT_PLANS)(self._plan)

    def _plan(self, wanted: tuple[int, ...]) -> Plan:
        # A Silence layer gives its bottoms, which the colorization recipe relies on.
        asked = [self.layers[place].tops or self.layers[place].bottoms for place in wanted]
        results = [[blob.data_storage for blob in blobs] for blobs in asked]
        needed = set(itertools.chain(*results))
        stages: list[tuple[int, Layer | FusedPass]] = []
        places: list[int] = []
        for fused, run in itertools.groupby(
            reversed(range(len(self.layers))), lambda p: isinstance(self.layers[p], GraphLayer)
        ):
            later, chosen = frozenset(needed), []
            for place in run:
                layer = self.layers[place]
                if not layer.kind.aliases_bottom and any(
                    top.data_storage in needed for top in layer.tops
                ):
                    needed.update(bottom.data_storage for bottom in layer.bottoms)
                    chosen.append(place)
            places += chosen
            if not fused:
                stages += [(place, self.layers[place]) for place in chosen]
            elif chosen:
                layers = [self.layers[place] for place in reversed(chosen)]
                graphs = [layer for layer in layers if isinstance(layer, GraphLayer)]
                stages.append((chosen[-1], FusedPass(graphs, later, False, replays=False)))
        inputs = [name for name, storage in self.inputs.items() if storage in needed]
        return Plan(stages[::-1], inputs, frozenset(places), results)

    def load(self, place: int, arrays: Sequence[Array]) -> None:
        """Axes of size 1 may differ, as they do between OpenCV's arrays and Caffe's."""
        layer = self.layers[place]
        shapes = layer.owned.shapes
        if layer.kind.optional_bias and len(arrays) == 1 and len(shapes) == 2:
            arrays = [*arrays, np.zeros(shapes[1], np.float32)]
        if not shapes or (not arrays and layer.spec.proto.blobs):
            return
        given = [array.shape for array in arrays]
        if list(map(_squeezed, given)) != list(map(_squeezed, shapes)):
            raise self._misfit(layer, given)
        for blob, array in zip(layer.blobs, arrays, strict=True):
            blob.data_storage.write(array.reshape(blob.shape))

    def _misfit(self, layer: Layer, given: list[tuple[int, ...]]) -> NetError:
        if not given:
            fix = "give the caffemodel that has them, or assign net.getLayer(name).blobs"
            return layer.spec.error("it has no weights", fix=fix)
        inputs = ", ".join(str(storage.shape) for storage in self.inputs.values())
        return layer.spec.error(
            f"its weights have shapes {given}, but an input of shape {inputs} needs "
            f"{layer.owned.shapes}",
            fix="give the input the channels and size that the net was trained for, as (batch, "
            "channels, height, width), and use the weights that belong to this net",
        )


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(dim for dim in shape if dim != 1)
