"""What a net says about its layers: their names, weights, shapes and costs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.base.files import StrPath, atomic_write
from dragonlite.caffe.engine.grids import set_grids
from dragonlite.caffe.engine.registry import LayerType
from dragonlite.caffe.forks.opencv.importer import Imported, opencv_type
from dragonlite.caffe.forks.opencv.settings import Extras, known_settings, warn_of_unread
from dragonlite.caffe.formats.definition import NetDefinition
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.caffe.formats.weights import LayerWeights, by_name
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.dnn import custom
from dragonlite.dnn.costs import flops
from dragonlite.dnn.engine import BuiltNet
from dragonlite.dnn.layer import Layer, as_mat
from dragonlite.dnn.opencv import public
from dragonlite.dnn.wiring import Wiring
from dragonlite.errors import BadIndexError, ShapeError, UnknownNameError, did_you_mean
from dragonlite.graph.scopes import Mode, chosen_precision, recorded_mode_scope

Shape = tuple[int, ...]


class Description:
    """The part of `Net` that needs no input values. Layer 0 stands for the inputs."""

    def __init__(
        self,
        definition: NetDefinition | None = None,
        weights: Sequence[LayerWeights] = (),
        extras: Mapping[int | None, Extras] | None = None,
    ):
        """Describe the net of `definition`.

        Layers that share a name take the `weights` of that name in turn. `extras` has the fields
        that `TolerantParser` set aside.
        """
        self.wiring = Wiring(definition or NetDefinition("", False, 0, [], []))
        self._extras, self._mode = extras or {}, Mode(precision=chosen_precision())
        #: The layers whose weights have been assigned since the engine took them.
        self._changed: set[Layer] = set()
        self._layers = [Layer("_input", "", (), self._changed, self.wiring.inputs)]
        self._ids = {"_input": 0}
        waiting = by_name(weights)
        for spec, name in zip(self.wiring.layers, self.wiring.names(), strict=True):
            stored = next(waiting[spec.proto.name], LayerWeights(name, "", []))
            arrays = [blob.data for blob in stored.blobs]
            self._ids.setdefault(name, len(self._layers))
            self._layers.append(Layer(name, spec.proto.type, arrays, self._changed))
            self._layers[-1].grids = stored.grids
        for number, spec in enumerate(self.wiring.layers, 1):  # a Convolution's own name works too
            self._ids.setdefault(spec.proto.name, number)

    def _weight_shapes(self) -> list[list[Shape]]:
        return [[array.shape for array in layer.weights] for layer in self._layers[1:]]

    def _assembled(self, shapes: Mapping[str, Shape]) -> BuiltNet:
        """The layers for inputs of these shapes, not yet holding their weights."""
        sources = (id(spec.source) for spec in self.wiring.layers)
        layers = dict(zip(sources, self._layers[1:], strict=True))

        def types(spec: LayerSpec) -> LayerType:
            layer = None if spec.automatic else layers.get(id(spec.source))
            extras = (layer and self._extras.get(id(spec.source))) or Extras()
            if layer and custom.is_registered(layer.type):
                params = known_settings(spec.proto) | extras.as_written()
                return custom.custom_type(layer.type, params, layer.blobs)
            stored = [array.shape for array in layer.weights] if layer else []
            return opencv_type(spec, Imported(extras, stored))

        with recorded_mode_scope(self._mode):
            built = BuiltNet(self.wiring.sized(shapes), types)
        pairs = zip(built.layers, self._layers[1:], strict=False)
        set_grids(built.layers, {made: layer.grids for made, layer in pairs if layer.grids})
        warn_of_unread(self._extras.values())
        return built

    def empty(self) -> bool:
        return len(self._layers) == 1

    def _id(self, layer: Any, least: int = 0) -> int:
        """The id of a layer that is given by name or by id. It must be at least `least`."""
        if hasattr(layer, "getIntValue"):  # OpenCV's DictValue
            layer = layer.getStringValue() if layer.isString() else layer.getIntValue()
        if isinstance(layer, np.ndarray) and layer.size == 1:
            layer = layer.item()
        if isinstance(layer, int | np.integer):
            if not least <= layer < len(self._layers):
                fix = f"use an id from {least} to {len(self._layers) - 1}"
                raise BadIndexError(f"the net has no layer {layer}", fix=fix)
            return int(layer)
        found = self._ids.get(str(layer), -1)
        if found < least:
            makers = zip(self.wiring.layers, self._layers[1:], strict=True)
            maker = next((x.name for spec, x in makers if layer in list(spec.proto.top)), None)
            of_blob = maker and f"that is a blob; name the layer that makes it, {maker!r}"
            hint = of_blob or did_you_mean(str(layer), self.getLayerNames())
            message = f"the net has no layer named {layer!r}"
            raise UnknownNameError(message, fix=hint or "net.getLayerNames() has the names")
        return found

    def getLayerNames(self) -> tuple[str, ...]:
        """The layers' names, in order of id from 1. The input layer is left out."""
        return tuple(layer.name for layer in self._layers[1:])

    def getLayerId(self, layer: str) -> int:
        """The id of the layer with this name, or -1 if there is none."""
        return self._ids.get(layer, -1)

    @public
    def getLayer(self, layerId: int | str | None = None, *, layerName: str | None = None) -> Layer:
        """The layer with this id or name."""
        return self._layers[self._id(layerName or layerId)]

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted(set(self._types())))

    def getLayersCount(self, layerType: str) -> int:
        return self._types().count(layerType)

    def _types(self) -> list[str]:
        return ["__NetInputLayer__", *(layer.type for layer in self._layers[1:])]

    def getUnconnectedOutLayers(self) -> Array:
        """The ids of the layers that no other reads."""
        return np.array(self.wiring.ends(), np.int32) + 1

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._layers[place + 1].name for place in self.wiring.ends())

    @public
    def getParam(
        self, layer: int | str | None = None, numParam: int = 0, *, layerName: str | None = None
    ) -> Array:
        return as_mat(self._having(layerName or layer, numParam).weights[numParam])

    @public
    def setParam(
        self,
        layer: int | str | None = None,
        numParam: int = 0,
        blob: ArrayLike | None = None,
        *,
        layerName: str | None = None,
    ) -> None:
        found = self._having(layerName or layer, numParam)
        arrays: list[Any] = list(found.weights)
        arrays[numParam] = blob
        found.blobs = arrays

    def _having(self, layer: int | str | None, index: int) -> Layer:
        """The given layer, which must have a blob of weights with this index."""
        found = self.getLayer(layer)
        if not 0 <= index < len(found.weights):
            message = f"layer {found.name!r} has {len(found.weights)} blobs, so no blob {index}"
            raise BadIndexError(message, fix="to add blobs, assign net.getLayer(name).blobs")
        return found

    @public
    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        """Declare an input's shape, in place of the prototxt's."""
        self.wiring.declared[self.wiring.input_named(inputName)] = _as_shape(shape)

    def _sized(
        self,
        layerId: Any = None,
        netInputShapes: Any = None,
        *,
        netInputShape: Any = None,
    ) -> tuple[BuiltNet, Sequence[int]]:
        """The net built for the given input shapes, and the ids of the layers asked about.

        The arguments are those of `getFLOPS`: a shape or a list of them, perhaps after a layer's
        id.
        """
        given = netInputShapes if netInputShape is None else netInputShape
        if given is None:
            layerId, given = None, layerId
        several = np.iterable(given) and all(map(np.iterable, given))
        shapes, names = [_as_shape(x) for x in (given if several else [given])], self.wiring.inputs
        if len(shapes) > len(names):
            message = f"there are {len(shapes)} shapes for the inputs {names}"
            raise ShapeError(message, fix="give one for each")
        ids = range(len(self._layers)) if layerId is None else [self._id(layerId)]
        return self._assembled(dict(zip(names, shapes, strict=False))), ids

    @public
    def getFLOPS(self, *args: Any, **kwargs: Any) -> int:
        """OpenCV's count for `(shape)`, `([shapes])` or, of one layer, `(layerId, shape)`."""
        built, ids = self._sized(*args, **kwargs)
        return sum(flops(built.layers[number - 1]) for number in ids if number)

    @public
    def getMemoryConsumption(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The bytes of the weights, and of all tops if none shared memory.

        It takes the arguments of `getFLOPS`.
        """
        built, ids = self._sized(*args, **kwargs)
        tops = built.shapes()[1]
        weights = sum(array.nbytes for number in ids for array in self._layers[number].weights)
        return weights, FLOAT32.itemsize * sum(math.prod(x) for number in ids for x in tops[number])

    @public
    def getLayersShapes(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """For `(shape)` or `([shapes])`: the ids, and each layer's bottoms' and tops' shapes."""
        built, ids = self._sized(*args, **kwargs)
        sides = (
            tuple(tuple(np.array(shape, np.int32) for shape in side[number]) for number in ids)
            for side in built.shapes()
        )
        return np.array(ids, np.int32), *sides

    def dump(self) -> str:
        """The layers and their links, in Graphviz's language."""
        lines, makers = [], dict.fromkeys(self.wiring.inputs, 0)
        for number, layer in enumerate(self._layers):
            label = f"{layer.name}\n{layer.type}".replace("\\", "\\\\").replace('"', '\\"')
            lines.append(f'  {number} [shape=box label="{label}"]'.replace("\n", "\\n"))
        for number, spec in enumerate(self.wiring.layers, 1):
            lines += [f"  {makers[name]} -> {number}" for name in spec.proto.bottom]
            makers |= dict.fromkeys(spec.proto.top, number)
        return "\n".join(["digraph G {", *lines, "}\n"])

    @public
    def dumpToFile(self, path: StrPath) -> None:
        with atomic_write(path) as file:
            file.write(self.dump().encode())


def _as_shape(given: Any) -> Shape:
    whole = np.iterable(given) and all(isinstance(x, int | np.integer) and x >= 0 for x in given)
    if not whole:
        raise ShapeError(f"{given!r} is not a shape", fix="give whole numbers, as in blob.shape")
    return tuple(map(int, given))
