"""`Net`, as OpenCV spells it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.caffe.engine.mode import chosen_device
from dragonlite.caffe.formats.definition import NetDefinition
from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.dnn import constants, opencv
from dragonlite.dnn.description import Description, Shape
from dragonlite.dnn.engine import BuiltNet, Route
from dragonlite.dnn.images import channel_values
from dragonlite.dnn.layer import as_mat
from dragonlite.dnn.opencv import public
from dragonlite.dnn.settings import Extras
from dragonlite.errors import ArgumentError, DTypeError, NetError, ShapeError
from dragonlite.graph.scopes import Device
from dragonlite.runtime.devices import backend_for, gpu_or_host, host_device


class Net(Description):
    """Made by `readNetFromCaffe`. As in OpenCV, its first forward pass builds the layers."""

    def __init__(
        self,
        definition: NetDefinition | None = None,
        weights: Mapping[str, list[list[Array]]] | None = None,
        extras: Mapping[int | None, Extras] | None = None,
    ):
        super().__init__(definition, weights, extras)
        self._engine: BuiltNet | None = None
        #: The shapes of the inputs, and of each layer's weights, that the engine was built for.
        self._built_inputs: dict[str, Shape] = {}
        self._built_weights: list[list[Shape]] = []
        #: The inputs that have been set; None once the engine holds the value.
        self._inputs: dict[str, Array | None] = {}
        self._device: Device | None = None
        self._times: list[tuple[int, int]] = []

    @public
    def setInput(
        self, blob: ArrayLike, name: str = "", scalefactor: float = 1.0, mean: Any = None
    ) -> None:
        """Give an input, by default the first, the value (blob - mean) * scalefactor."""
        name = self.wiring.input_named(name)
        array = as_array(opencv.unwrapped(blob), FLOAT32, f"the blob for {name!r}")
        if array.shape[2:] == (3,) and len(self.wiring.declared[name]) == 4:
            message = f"the blob for {name!r} has shape {array.shape}, as an image has"
            raise ShapeError(message, fix="give blobFromImage(image, scalefactor, size, mean)")
        if mean is not None and array.ndim > 1:
            means = channel_values(mean, array.shape[1], "mean")
            array = array - means.reshape((-1,) + (1,) * (array.ndim - 2))
        if scalefactor is not None and scalefactor != 1:
            array = array * as_array(scalefactor, FLOAT32, "scalefactor")
        if self._engine:
            self._engine.inputs[name].write(array)
        self._inputs[name] = None if self._engine else array.copy()

    @public
    def forward(
        self,
        outputName: Any = None,
        outputBlobs: Any = None,
        *,
        outBlobNames: Sequence[str] | None = None,
    ) -> Any:
        """A copy of the first top of this layer, or of the last; for a list, a tuple of those.

        With a list of arrays, as in `forward([], name)`, it gives all that layer's tops.
        """
        names = outputName if outBlobNames is None else outBlobNames
        if isinstance(outputBlobs, str) or _are_arrays(names):
            names, outputBlobs = outputBlobs, names or []
        if names is None or isinstance(names, str):
            (tops,) = self._run([names or self._layers[-1].name]).results
            if outputBlobs is None:
                return as_mat(tops[0].read())
            return _filled(outputBlobs, [as_mat(top.read()) for top in tops])
        if not np.iterable(names) or not len(names):
            message = f"forward takes a layer's name or a list of names, not {names!r}"
            raise DTypeError(message, fix="net.getUnconnectedOutLayersNames() gives the outputs")
        return _filled(outputBlobs, [as_mat(tops[0].read()) for tops in self._run(names).results])

    @public
    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """Copies of all the tops of each of these layers."""
        results = self._run(outBlobNames).results
        return tuple(tuple(as_mat(top.read()) for top in tops) for tops in results)

    def _run(self, names: Sequence[str]) -> Route:
        if self.empty():
            raise NetError("the net has no layers", fix="make it with readNetFromCaffe")
        wanted = tuple([self._id(name, least=1) - 1 for name in names])
        if not self._inputs:
            self._require_inputs(self.wiring.inputs)
        engine = self._engine
        if engine and not (self._changed and self._weight_shapes() != self._built_weights):
            try:
                return self._pass(engine, wanted)
            except (NetError, ShapeError):
                # Some of OpenCV's layers take their meaning from their bottoms' sizes.
                if {x: engine.inputs[x].shape for x in self._inputs} == self._built_inputs:
                    raise
        return self._pass(self._build(wanted), wanted)

    def _pass(self, engine: BuiltNet, wanted: tuple[int, ...]) -> Route:
        route = engine.route(wanted)
        self._require_inputs(route.inputs)
        if self._changed:
            self._load(engine, route)
        self._times = route.run(backend_for(self._device or chosen_device()))
        return route

    def _require_inputs(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self._inputs:
                fix = f"call net.setInput(blob, {name!r}) first"
                raise NetError(f"input {name!r} has not been set", fix=fix)

    def _build(self, wanted: tuple[int, ...]) -> BuiltNet:
        """The inputs size the weights, so the engine is kept only if the weights fit."""
        held = self._engine.inputs if self._engine else {}
        given = {name: held[name].read() if x is None else x for name, x in self._inputs.items()}
        shapes = {name: array.shape for name, array in given.items()}
        engine = self._assembled(shapes)
        self._changed.update(self._layers[1:])
        try:
            self._load(engine, engine.route(wanted))
        except BaseException:
            self._changed.update(self._layers[1:])  # an earlier engine has yet to take them
            raise
        for name, array in given.items():
            engine.inputs[name].write(array)
        self._engine, self._inputs = engine, dict.fromkeys(given)
        self._built_inputs, self._built_weights = shapes, self._weight_shapes()
        return engine

    def _load(self, engine: BuiltNet, route: Route) -> None:
        """A layer that does not run may still be waiting for its weights."""
        for place, layer in enumerate(self._layers[1:]):
            if layer in self._changed and (place in route.places or not engine.layers[place].blobs):
                engine.load(place, layer.weights)
                self._changed.remove(layer)

    @public
    def setPreferableBackend(self, backendId: int) -> None:
        """Only the target matters: every back end is DragonLite's own."""
        _require_constant(backendId, "DNN_BACKEND_")

    @public
    def setPreferableTarget(self, targetId: int) -> None:
        """The CUDA targets run on the first GPU, and all others on the CPU."""
        _require_constant(targetId, "DNN_TARGET_")
        on_gpu = targetId in (constants.DNN_TARGET_CUDA, constants.DNN_TARGET_CUDA_FP16)
        self._device = gpu_or_host(0) if on_gpu else host_device()

    def enableFusion(self, fusion: bool) -> None:
        """No effect: fusion never hides a layer's result here."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """No effect: the compiler chooses."""

    def getPerfProfile(self) -> tuple[int, Array]:
        """The last pass's ticks, in all and for each layer. A fused run counts under its first."""
        cv2 = opencv.loaded()
        ticks = np.zeros(len(self._layers) - 1)
        for place, nanoseconds in self._times:
            ticks[place] = round(nanoseconds * (cv2.getTickFrequency() / 1e9 if cv2 else 1))
        return int(ticks.sum()), ticks


def _require_constant(value: object, prefix: str) -> None:
    if value not in [number for name, number in constants.NAMES.items() if name.startswith(prefix)]:
        raise ArgumentError(f"{value!r} is none of the {prefix} constants", fix="give one of those")


def _are_arrays(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(x, np.ndarray) for x in value)


def _filled(given: Sequence[Array] | None, results: list[Array]) -> tuple[Array, ...]:
    """`results`, each in the caller's own array if that fits it."""
    for index, (array, result) in enumerate(zip(given or (), results, strict=False)):
        results[index] = opencv.into(array, result)
    return tuple(results)
