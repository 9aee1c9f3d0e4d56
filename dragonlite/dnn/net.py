"""`Net`, as OpenCV spells it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.caffe.engine.mode import chosen_device
from dragonlite.caffe.engine.registry import LayerType
from dragonlite.caffe.formats.definition import LayerSpec, NetDefinition
from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.dnn import constants, custom, opencv
from dragonlite.dnn.detectors import opencv_type
from dragonlite.dnn.engine import BuiltNet, Route
from dragonlite.dnn.images import channel_means
from dragonlite.dnn.layer import Layer, as_mat
from dragonlite.dnn.opencv import public
from dragonlite.dnn.settings import UnknownBlocks, known_settings
from dragonlite.dnn.wiring import Wiring
from dragonlite.errors import (
    ArgumentError,
    BadIndexError,
    DTypeError,
    NetError,
    ShapeError,
    UnknownNameError,
    did_you_mean,
)
from dragonlite.graph.scopes import Device, Mode, chosen_precision, recorded_mode_scope
from dragonlite.runtime.devices import backend_for, gpu_or_host, host_device


class Net:
    """Made by `readNetFromCaffe`. As in OpenCV, its first forward pass builds the layers."""

    def __init__(self) -> None:
        self._wiring = Wiring(NetDefinition("", False, 0, [], []))
        self._changed: set[Layer] = set()
        self._mode = Mode(precision=chosen_precision())
        #: By id. Layer 0 stands for the inputs.
        self._layers = [Layer("_input", "", (), self._changed)]
        self._ids = {"_input": 0}
        self._unknown: Mapping[int, UnknownBlocks] = {}
        self._engine: BuiltNet | None = None
        #: The inputs that have been set; None once the engine holds the value.
        self._inputs: dict[str, Array | None] = {}
        self._device: Device | None = None
        self._times: list[tuple[int, int]] = []

    @classmethod
    def _of(
        cls,
        definition: NetDefinition,
        weights: Mapping[str, list[list[Array]]],
        unknown: Mapping[int, UnknownBlocks],
    ) -> Self:
        """`weights` has the arrays of each stored layer of each name."""
        net = cls()
        net._wiring, net._unknown = Wiring(definition), unknown
        turns = {name: iter(stored) for name, stored in weights.items()}
        for spec, name in zip(net._wiring.layers, net._wiring.names(), strict=True):
            arrays = next(turns.get(spec.proto.name, iter(())), [])
            net._ids.setdefault(name, len(net._layers))
            net._layers.append(Layer(name, spec.proto.type, arrays, net._changed))
        for number, spec in enumerate(net._wiring.layers, 1):  # a Convolution's own name works too
            net._ids.setdefault(spec.proto.name, number)
        return net

    def empty(self) -> bool:
        return len(self._layers) == 1

    @public
    def setInput(
        self, blob: ArrayLike, name: str = "", scalefactor: float = 1.0, mean: Any = None
    ) -> None:
        """Give an input, by default the first, the value (blob - mean) * scalefactor."""
        names = self._wiring.inputs
        if not names:
            fix = "read a deploy prototxt, which has an Input layer"
            raise NetError("the net has no inputs", fix=fix)
        if (name := name or names[0]) not in names:
            fix = f"its inputs are {', '.join(map(repr, names))}"
            raise UnknownNameError(f"the net has no input named {name!r}", fix=fix)
        array = as_array(blob, FLOAT32, f"the blob for {name!r}")
        if array.shape[2:] == (3,) and self._wiring.declared_axes(name) == 4:
            message = f"the blob for {name!r} has shape {array.shape}, as an image has"
            raise ShapeError(message, fix="give blobFromImage(image, scalefactor, size, mean)")
        if mean is not None and array.ndim > 1:
            means = channel_means(mean, array.shape[1])
            array = array - means.reshape((-1,) + (1,) * (array.ndim - 2))
        if scalefactor != 1:
            array = array * as_array(scalefactor, FLOAT32, "scalefactor")
        if self._engine:
            self._engine.inputs[name].write(array)
        self._inputs[name] = None if self._engine else array.copy()

    @public
    def forward(
        self,
        outputName: str | Sequence[str] | None = None,
        *,
        outBlobNames: Sequence[str] | None = None,
    ) -> Any:
        """A copy of the first top of this layer, or of the last; for a list, a tuple of those."""
        names = outputName if outBlobNames is None else outBlobNames
        if names is None or isinstance(names, str):
            return as_mat(self._run([names or self._layers[-1].name]).results[0][0].read())
        if not np.iterable(names) or not len(names):
            message = f"forward takes a layer's name or a list of names, not {names!r}"
            raise DTypeError(message, fix="net.getUnconnectedOutLayersNames() gives the outputs")
        return tuple([as_mat(tops[0].read()) for tops in self._run(names).results])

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
            self._require_inputs(self._wiring.inputs)
        engine = self._engine or self._build(wanted)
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
        given = {name: x for name, x in self._inputs.items() if x is not None}
        layers = dict(
            zip((id(x.source) for x in self._wiring.layers), self._layers[1:], strict=True)
        )

        def types(spec: LayerSpec) -> LayerType:
            unknown = self._unknown.get(id(spec.source))
            if not spec.automatic and custom.is_registered(spec.proto.type):
                params = known_settings(spec.proto) | (unknown.values if unknown else {})
                return custom.custom_type(spec.proto.type, params, layers[id(spec.source)].blobs)
            if unknown and not spec.automatic:
                raise unknown.error
            return opencv_type(spec)

        definition = self._wiring.sized({name: x.shape for name, x in given.items()})
        with recorded_mode_scope(self._mode):
            engine = BuiltNet(definition, types)
        self._changed.update(self._layers[1:])
        self._load(engine, engine.route(wanted))
        for name, array in given.items():
            engine.inputs[name].write(array)
        self._engine, self._inputs = engine, dict.fromkeys(given)
        return engine

    def _load(self, engine: BuiltNet, route: Route) -> None:
        """A layer that does not run may still be waiting for its weights."""
        for place, layer in enumerate(self._layers[1:]):
            if layer in self._changed and (place in route.places or not engine.layers[place].blobs):
                engine.load(place, layer._weights)
                self._changed.remove(layer)

    def _id(self, layer: int | str, least: int = 0) -> int:
        if isinstance(layer, int | np.integer):
            if not least <= layer < len(self._layers):
                fix = f"use an id from {least} to {len(self._layers) - 1}"
                raise BadIndexError(f"the net has no layer {layer}", fix=fix)
            return int(layer)
        found = self._ids.get(str(layer), -1)
        if found < least:
            makers = zip(self._wiring.layers, self._layers[1:], strict=True)
            maker = next((x.name for spec, x in makers if layer in list(spec.proto.top)), None)
            of_blob = maker and f"that is a blob; name the layer that makes it, {maker!r}"
            hint = of_blob or did_you_mean(str(layer), self.getLayerNames())
            message = f"the net has no layer named {layer!r}"
            raise UnknownNameError(message, fix=hint or "net.getLayerNames() has the names")
        return found

    def getLayerNames(self) -> tuple[str, ...]:
        """The name of the layer with id i is at i - 1."""
        return tuple(layer.name for layer in self._layers[1:])

    def getLayerId(self, layer: str) -> int:
        """-1 if there is no such layer."""
        return self._ids.get(layer, -1)

    @public
    def getLayer(self, layerId: int | str) -> Layer:
        """By id or by name."""
        return self._layers[self._id(layerId)]

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({"__NetInputLayer__", *(layer.type for layer in self._layers[1:])}))

    def getLayersCount(self, layerType: str) -> int:
        return sum(layer.type == layerType for layer in self._layers)

    def getUnconnectedOutLayers(self) -> Array:
        """The ids of the layers that no other reads."""
        return np.array(self._wiring.ends(), np.int32) + 1

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._layers[place + 1].name for place in self._wiring.ends())

    @public
    def getParam(self, layer: int | str, numParam: int = 0) -> Array:
        return as_mat(self._having(layer, numParam)._weights[numParam])

    @public
    def setParam(self, layer: int | str, numParam: int, blob: ArrayLike) -> None:
        found = self._having(layer, numParam)
        found.blobs = [blob if i == numParam else old for i, old in enumerate(found._weights)]

    def _having(self, layer: int | str, index: int) -> Layer:
        found = self.getLayer(layer)
        if not 0 <= index < len(found._weights):
            message = f"layer {found.name!r} has {len(found._weights)} blobs, so no blob {index}"
            raise BadIndexError(message, fix="to add blobs, assign net.getLayer(name).blobs")
        return found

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
