"""`Net`, as OpenCV spells it."""

from __future__ import annotations

import copy
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.base.turns import WatchedTurn
from dragonlite.caffe.engine.engine import REPLICA_FIX
from dragonlite.caffe.engine.mode import chosen_device
from dragonlite.caffe.forks.opencv.settings import Extras
from dragonlite.caffe.formats.definition import NetDefinition
from dragonlite.caffe.formats.weights import LayerWeights
from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.dnn import constants, opencv
from dragonlite.dnn.description import Description, Shape
from dragonlite.dnn.engine import BuiltNet, Route
from dragonlite.dnn.images import channel_values
from dragonlite.dnn.layer import as_mat
from dragonlite.dnn.opencv import public
from dragonlite.errors import ArgumentError, DTypeError, NetError, ShapeError
from dragonlite.graph.scopes import Device
from dragonlite.runtime.devices import backend_for, gpu_or_host, host_device


class Net(Description):
    """A net from `readNetFromCaffe`. As in OpenCV, its first forward pass builds the layers."""

    def __init__(
        self,
        definition: NetDefinition | None = None,
        weights: Sequence[LayerWeights] = (),
        extras: Mapping[int | None, Extras] | None = None,
    ):
        super().__init__(definition, weights, extras)
        self._device: Device | None = None
        self._start_unbuilt()

    def _start_unbuilt(self) -> None:
        self._engine: BuiltNet | None = None
        #: The shapes of the inputs, and of each layer's weights, that the engine was built for.
        self._built_inputs: dict[str, Shape] = {}
        self._built_weights: list[list[Shape]] = []
        #: The inputs that have been set. Once there is an engine, these are its own storages.
        self._inputs: dict[str, Storage] = {}
        self._turn = WatchedTurn("net", REPLICA_FIX)
        #: A snapshot of each input that this thread has set, until its next forward pass.
        self._unread = threading.local()
        self._times: list[tuple[int, int]] = []

    def replica(self) -> Self:
        """The same net for another thread: inputs of its own, and this net's weights and code."""
        twin = copy.copy(self)
        twin._changed, twin.wiring = set(), copy.copy(self.wiring)
        twin.wiring.declared = dict(self.wiring.declared)
        twin._layers = [layer.twin(twin._changed) for layer in self._layers]
        twin._start_unbuilt()
        return twin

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
        self._turn.run(self._set, name, array)

    def _set(self, name: str, array: Array) -> None:
        unread = vars(self._unread)
        unread.pop(name, None)  # or the write would have to keep the old value
        if name not in self._inputs:
            self._inputs[name] = self._engine.inputs[name] if self._engine else Storage()
        self._inputs[name].write(array)
        unread[name] = self._inputs[name].snapshot()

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
            name = names or self._layers[-1].name
            if outputBlobs is None:
                return self._results([name], slice(1))[0][0]
            return _filled(outputBlobs, self._results([name], slice(None))[0])
        if not (listed := list(names) if np.iterable(names) else []):
            message = f"forward takes a layer's name or a list of names, not {names!r}"
            raise DTypeError(message, fix="net.getUnconnectedOutLayersNames() gives the outputs")
        return _filled(outputBlobs, [tops[0] for tops in self._results(listed, slice(1))])

    @public
    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """Copies of all the tops of each of these layers."""
        return tuple(map(tuple, self._results(outBlobNames, slice(None))))

    def _results(self, names: Sequence[str], which: slice) -> list[list[Array]]:
        """Run the net on this thread's inputs, and copy these tops of each of the layers."""

        def run() -> list[list[Array]]:
            self._take_own_inputs()
            return [[as_mat(x.read()) for x in tops[which]] for tops in self._run(names).results]

        return self._turn.run(run)

    def _take_own_inputs(self) -> None:
        """Restore this thread's inputs, if another thread has called `setInput` since."""
        unread = vars(self._unread)
        while unread:
            name, value = unread.popitem()
            if not self._inputs[name].holds(value):
                self._turn.note_sharing()
                self._inputs[name].write(value.read())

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
        """Build the layers for the present inputs, and keep them only if the weights fit."""
        given = {name: storage.read() for name, storage in self._inputs.items()}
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
        self._engine, self._inputs = engine, {name: engine.inputs[name] for name in given}
        self._built_inputs, self._built_weights = shapes, self._weight_shapes()
        return engine

    def _load(self, engine: BuiltNet, route: Route) -> None:
        """Hand changed weights to the layers of `route`. The others may have none yet."""
        for place, layer in enumerate(self._layers[1:]):
            if layer in self._changed and (place in route.places or not engine.layers[place].blobs):
                engine.load(place, layer.weights, layer.storages)
                self._changed.remove(layer)

    @public
    def setPreferableBackend(self, backendId: int) -> None:
        """Check `backendId`, which has no effect: only the target chooses where to run."""
        _require_constant(backendId, "DNN_BACKEND_")

    @public
    def setPreferableTarget(self, targetId: int) -> None:
        """Choose the device: the first GPU for the CUDA targets, and otherwise the CPU."""
        _require_constant(targetId, "DNN_TARGET_")
        on_gpu = targetId in (constants.DNN_TARGET_CUDA, constants.DNN_TARGET_CUDA_FP16)
        self._device = gpu_or_host(0) if on_gpu else host_device()

    def enableFusion(self, fusion: bool) -> None:
        """No effect: fusion never hides a layer's result here."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """No effect: the compiler chooses."""

    def getPerfProfile(self) -> tuple[int, Array]:
        """The last pass's ticks, in all and for each layer.

        Layers that were fused are counted under the first of them.
        """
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
