"""A net or a function as a graph to calibrate, and the way to give it the result."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from dragonlite.caffe.engine.graph_layer import GraphLayer
from dragonlite.caffe.engine.grids import set_grids
from dragonlite.caffe.engine.layer import InputLayer, NetLayer
from dragonlite.caffe.engine.layer_graph import scripted_tops
from dragonlite.caffe.engine.net import Net, engine_of
from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.quantization import Grid
from dragonlite.core.storage import Storage
from dragonlite.errors import ArgumentError, NetError
from dragonlite.graph.primitives.elementwise import Identity
from dragonlite.graph.quantizing import Site, quantized, sites_in, unquantized
from dragonlite.graph.scopes import phase_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.proto import caffe_pb2
from dragonlite.quantization.calibration import Subject
from dragonlite.report.graphs import place_of
from dragonlite.runtime.function import Function, internals_of, redefine
from dragonlite.runtime.signature import Signatures, symbolic_shape


class LayerLabel(NamedTuple):
    """What a report calls a layer. `key` tells it from another of the same name."""

    name: str
    type: str
    key: Hashable


class Quantizable(Protocol):
    @property
    def subject(self) -> Subject: ...

    def layer_of(self, site: Site) -> LayerLabel | None:
        """The layer that `site` belongs to, or None if the site cannot be given a grid."""

    def adopt(self, grids: Mapping[Site, Grid]) -> None:
        """Run with these grids from now on, and with no others."""


def _in_order(batch: object, names: Sequence[Sequence[object]]) -> list[Any]:
    """One batch's value for each input. `names` has the keys that each input may go by."""
    first = [keys[0] for keys in names]
    fix = f"give a list of batches, each a dict with the keys {first}"
    if not isinstance(batch, Mapping):
        values = list(batch) if isinstance(batch, tuple) else [batch]
        if len(values) != len(names):
            raise ArgumentError(f"a batch has {len(values)} arrays, not {len(names)}", fix=fix)
        return values
    found = [[batch[key] for key in keys if key in batch] for keys in names]
    if len(batch) != len(names) or not all(found):
        raise ArgumentError(f"a batch has the keys {list(batch)}", fix=fix)
    return [values[0] for values in found]


class QuantizableFunction:
    def __init__(self, call: Function, batches: Sequence[object]):
        definition, graph, _ = internals_of(call)
        if call.updater or definition.updates:
            message = "int8 is for inference, and this function changes variables"
            raise ArgumentError(message, fix="quantize a function with no updater and no updates")
        names = [(x.stated_name or x, x) for x in definition.inputs]
        arrays = [
            [
                as_array(value, storage.dtype, f"the batch for {x.label}")
                for x, storage, value in zip(
                    graph.inputs, graph.arguments, _in_order(batch, names), strict=True
                )
            ]
            for batch in batches
        ]
        form = graph.form_for(tuple(x.shape for x in arrays[0]))
        if form.updates:
            message = "int8 is for inference, and this function trains or draws random numbers"
            raise ArgumentError(message, fix="make the function in phase_scope('TEST')")
        self._call = call
        self.subject = Subject(form.inputs, unquantized(form.returned, set(form.inputs)), arrays)

    def layer_of(self, site: Site) -> LayerLabel:
        return LayerLabel(place_of(site.reader.origin), type(site.reader.op).__name__, site.reader)

    def adopt(self, grids: Mapping[Site, Grid]) -> None:
        inputs, outputs, _ = self.subject
        redefine(self._call, inputs, quantized(outputs, grids, set(inputs)))


class QuantizableNet:
    """A net as a graph to calibrate.

    The graph's inputs are the tops of all the layers that run in Python, with the values that they
    have in float32. A replica computes them, so the net's own blobs stay as they are.
    """

    def __init__(self, net: Net, batches: Sequence[object]):
        if engine_of(net).phase != caffe_pb2.TEST:
            message = "int8 is for inference, and this net is in the TRAIN phase"
            raise NetError(message, fix="quantize a net that was made with caffe.TEST")
        self._net, twin = net, net.replica()
        layers = engine_of(twin).layers
        set_grids(layers, {})
        arrays = [_host_tops(twin, batch) for batch in batches]
        inputs = _leaves_for(arrays)
        #: The net's layer, and the number of its bottom, that each site reads.
        self._places: dict[Site, tuple[NetLayer, int]] = {}
        values: dict[Storage, Tensor] = {}
        waiting, outputs = iter(inputs), []
        for layer, original in zip(layers, engine_of(net).layers, strict=True):
            if isinstance(layer, GraphLayer):
                bottoms = [Identity()(values[x.data_storage]) for x in layer.bottoms]
                with phase_scope("TEST"):
                    tops = scripted_tops(layer, bottoms)
                for site in sites_in(ancestors(tops, set(bottoms))):
                    if (number := site.among(bottoms)) is not None:
                        self._places[site] = original, number
                outputs += tops
            else:
                tops = [next(waiting) for _ in layer.tops]
            values |= {x.data_storage: y for x, y in zip(layer.tops, tops, strict=False)}
        self.subject = Subject(inputs, outputs, arrays)

    def layer_of(self, site: Site) -> LayerLabel | None:
        if site not in self._places:
            return None
        layer, _ = self._places[site]
        return LayerLabel(layer.name, layer.type, layer)

    def adopt(self, grids: Mapping[Site, Grid]) -> None:
        found: dict[NetLayer, list[Grid | None]] = {}
        for site, grid in grids.items():
            layer, number = self._places[site]
            found.setdefault(layer, [None] * len(layer.bottoms))[number] = grid
        engine = engine_of(self._net)
        with engine.turn.lock:
            set_grids(engine.layers, found)


def _host_tops(net: Net, batch: object) -> list[Array]:
    """The tops of the net's inputs and other uncompiled layers, for one batch."""
    engine, values = engine_of(net), _in_order(batch, [(name,) for name in net.inputs])
    for name, value in zip(net.inputs, values, strict=True):
        array, blob = as_array(value, FLOAT32, f"the batch for {name!r}"), net.blobs[name]
        if array.ndim != len(blob.shape):
            message = f"the batch for {name!r} has shape {array.shape}, but the blob {blob.shape}"
            raise ArgumentError(message, fix="give a list of whole batches, not of single samples")
        blob.data_storage.write(array)
    found, done = [], 0
    for number, layer in enumerate(engine.layers, 1):
        if isinstance(layer, GraphLayer):
            continue
        if not isinstance(layer, InputLayer):
            engine.forward(range(done, number))
            done = number
        found += [top.data_storage.read().copy() for top in layer.tops]
    net.reshape()  # a batch that does not fit is reported in the net's own words
    return found


def _leaves_for(batches: Sequence[Sequence[Array]]) -> list[Tensor]:
    """A tensor for each input, with a symbol for each size that differs between batches."""
    signatures = Signatures()
    patterns = [signatures.patterns([x.shape for x in batch]) for batch in batches][-1]
    pairs = enumerate(zip(patterns, batches[0], strict=True))
    return [Tensor.leaf(symbolic_shape(f"input {n}", p, x.shape), FLOAT32) for n, (p, x) in pairs]
