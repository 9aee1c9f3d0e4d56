"""Runs just the layers that lead to what is asked for, fused between the host layers."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dragonlite.backends.base import Backend
from dragonlite.base.recent import Recent
from dragonlite.caffe.engine.assembly import Assembly
from dragonlite.caffe.engine.layer import InputLayer, NetLayer
from dragonlite.caffe.engine.naming import Naming
from dragonlite.caffe.engine.registry import LayerType
from dragonlite.caffe.engine.transfer import load_embedded_weights
from dragonlite.caffe.formats.definition import NetDefinition
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.errors import NetError
from dragonlite.runtime.operations import Operation
from dragonlite.runtime.schedule import Scheduler, Stage, leading_to, operations_in
from dragonlite.runtime.segment import Segment

_KEPT_ROUTES = 32


class Route(NamedTuple):
    """The stages that compute the tops of the layers that were asked for."""

    #: Pairs of the index of a stage's first layer, and the stage.
    stages: list[tuple[int, Stage]]
    inputs: list[str]
    #: The indices of the layers that run.
    places: frozenset[int]
    #: For each layer that was asked for, its tops.
    results: list[list[Storage]]

    def run(self, backend: Backend) -> list[tuple[int, int]]:
        """Run the stages. Gives the index of each one's first layer, and its nanoseconds."""
        times, start = [], time.perf_counter_ns()
        for place, stage in self.stages:
            if isinstance(stage, Segment):
                stage.run(backend)
            else:
                stage.forward()
            end = time.perf_counter_ns()
            times.append((place, end - start))
            start = end
        return times


class BuiltNet:
    """A net's layers, built for some input shapes.

    A layer's *place* is its index in `layers`, which has neither the inputs nor the automatic
    Splits.
    """

    def __init__(self, definition: NetDefinition, types: Callable[[LayerSpec], LayerType]):
        self._net = net = Assembly(definition, Naming(definition.name), types)
        load_embedded_weights(net.layers)
        self.inputs = {blob.name: blob.data_storage for blob in net.inputs}
        self.layers = [x for x in net.layers if not (x.spec.automatic or isinstance(x, InputLayer))]
        self._places: dict[Operation, int] = {x: place for place, x in enumerate(self.layers)}
        self._routes: Recent[tuple[int, ...], Route] = Recent(_KEPT_ROUTES)

    def shapes(self) -> list[list[list[tuple[int, ...]]]]:
        """The shapes of the bottoms, and those of the tops: of the inputs, then of each layer."""
        first = [storage.shape for storage in self.inputs.values()]
        sides = [x.bottoms for x in self.layers], [x.tops or x.bottoms for x in self.layers]
        return [[first, *([blob.shape for blob in blobs] for blobs in side)] for side in sides]

    def route(self, wanted: tuple[int, ...]) -> Route:
        return self._routes.find(wanted, self._new_route, wanted)

    def _new_route(self, wanted: tuple[int, ...]) -> Route:
        # A Silence layer gives its bottoms, which the colorization recipe relies on.
        asked = [self.layers[place].tops or self.layers[place].bottoms for place in wanted]
        results = [[blob.data_storage for blob in blobs] for blobs in asked]
        needed = {storage for tops in results for storage in tops}
        layers = leading_to(self.layers, needed)
        stages = Scheduler(layers, needed, replays=False).schedule(layers).stages
        read = needed.union(*(layer.inputs for layer in layers))
        return Route(
            [(self._places[operations_in(stage)[0]], stage) for stage in stages],
            [name for name, storage in self.inputs.items() if storage in read],
            frozenset(self._places[layer] for layer in layers),
            results,
        )

    def load(self, place: int, arrays: Sequence[Array], storages: list[Storage]) -> None:
        """Give the layer at `place` the weights `arrays`.

        `storages` is the list that replicas share. It is filled from `arrays` unless it holds them
        already.
        """
        layer = self.layers[place]
        shapes = layer.owned.shapes
        if layer.kind.optional_bias and len(arrays) == 1 and len(shapes) == 2:
            arrays = [*arrays, np.zeros(shapes[1], np.float32)]
        if not shapes or (not arrays and layer.spec.proto.blobs):
            return
        given = [array.shape for array in arrays]
        if len(given) != len(shapes) or not all(map(_fits, given, shapes)):
            raise self._misfit(layer, given)
        if [x.shape for x in storages] != [blob.shape for blob in layer.blobs]:
            pairs = zip(arrays, layer.blobs, strict=True)
            storages[:] = [Storage.of(array.reshape(blob.shape)) for array, blob in pairs]
        for parameter, storage in zip(layer.parameters, storages, strict=True):
            parameter.share(storage)

    def _misfit(self, layer: NetLayer, given: list[tuple[int, ...]]) -> NetError:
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


def _fits(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether OpenCV accepts stored weights of shape `given` for a blob of shape `wanted`.

    Axes of size 1 may differ, and a vector or the rows of a matrix may be stored with more axes.
    """
    flattens = len(wanted) == 1 or (len(wanted) == 2 and given[:1] == wanted[:1])
    return _squeezed(given) == _squeezed(wanted) or (
        flattens and math.prod(given) == math.prod(wanted)
    )


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(dim for dim in shape if dim != 1)
