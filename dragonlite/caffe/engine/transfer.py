"""Moving weights between a net's layers and files or other nets. Layers are matched by name."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence

from dragonlite.base.files import StrPath
from dragonlite.caffe.engine.graph_layer import GraphLayer
from dragonlite.caffe.engine.grids import is_quantized, load_grids
from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.caffe.engine.parameters import Parameter
from dragonlite.caffe.formats.stored_blob import StoredBlob, decode_blob
from dragonlite.caffe.formats.weights import (
    LayerWeights,
    is_hdf5,
    read_caffemodel,
    write_caffemodel,
)
from dragonlite.caffe.formats.wire import WireError
from dragonlite.core.storage import load_all
from dragonlite.errors import NetError, caution, warn

#: A layer's stored parameters, by their numbers.
_Blobs = dict[int, StoredBlob]

_MOST_NAMED = 20
# Types that say nothing of a fork. Most files have no others that their deploy nets lack.
_USUAL_IN_TRAINING = {"", "Accuracy", "Data", "Input", "SoftmaxWithLoss", "Split"}


def _by_name(layers: Sequence[NetLayer]) -> dict[str, NetLayer]:
    """The layers by name. Where several share a name, the first that has weights wins."""
    found: dict[str, NetLayer] = {}
    for layer in sorted(layers, key=lambda layer: not layer.parameters):
        found.setdefault(layer.name, layer)
    return found


def _mismatch(layer: NetLayer, problem: str, source: str) -> NetError:
    from dragonlite.caffe.formats.dialects.index import BUILT_IN

    fix = "use the weights that belong to this net; to train this layer afresh, rename it"
    own = layer.spec.header.fork
    others = [x.name for x in BUILT_IN.values() if layer.type in x.layers.split() and x.name != own]
    if own and others:
        fix += f". It was read as in the fork {own!r}: fork= chooses {' or '.join(others)} instead"
    return layer.spec.error(f"{problem} in {source}", fix=fix)


def _warn_of_another_fork(
    layers: Sequence[NetLayer], entries: Sequence[LayerWeights], source: str
) -> None:
    """Warn if the file's layer types show a fork in which one of the net's means something else."""
    types = {x.stored_type for x in entries if isinstance(x.stored_type, str)} - {
        layer.type for layer in layers
    }
    if types <= _USUAL_IN_TRAINING:
        return
    from dragonlite.caffe.formats.dialects.choice import contradiction

    stored = {(entry.name, entry.stored_type) for entry in entries}
    specs = [layer.spec for layer in layers if (layer.name, layer.type) in stored]
    if found := contradiction(specs, types, source):
        warn(*found)


def _owned(layers: Sequence[NetLayer]) -> dict[NetLayer, set[int]]:
    """The numbers of each layer's parameters, less those that it shares with an earlier one."""
    seen: set[Parameter] = set()
    owned: dict[NetLayer, set[int]] = {layer: set() for layer in layers}
    for layer in layers:
        for index, parameter in enumerate(layer.parameters):
            if parameter not in seen:
                seen.add(parameter)
                owned[layer].add(index)
    return owned


def _misfit(layer: NetLayer, blobs: _Blobs, needed: set[int]) -> str | None:
    """Why the stored `blobs` do not fit the layer, or None. `needed` numbers those it must get."""
    if not needed <= blobs.keys() <= set(range(len(layer.blobs))):
        return f"it has {len(layer.blobs)} parameters, but {len(blobs)}"
    for index, values in blobs.items():
        shape = layer.owned.shapes[index]
        if not values.fits(shape) and not values.fits(layer.blobs[index].shape):
            return f"parameter {index} has shape {shape}, but {values.data.shape}"
    return None


def _assign(matches: Sequence[tuple[NetLayer, _Blobs]]) -> None:
    values = []
    for layer, blobs in matches:
        for index, stored in blobs.items():
            blob = layer.parameters[index].blob
            values.append((blob.data_storage, stored.data.reshape(blob.shape)))
            if stored.diff is not None:
                values.append((blob.diff_storage, stored.diff.reshape(blob.shape)))
            layer.parameters[index].unfilled = None
    load_all(values)


def load_embedded_weights(layers: Sequence[NetLayer]) -> None:
    """Load the `blobs` that a prototxt gives its layers. A shared parameter keeps its owner's."""
    for layer, owned in _owned(layers).items():
        blobs = {}
        for index, message in enumerate(
            layer.spec.proto.blobs if layer.spec.header.has_blobs else ()
        ):
            try:
                blobs[index] = decode_blob(memoryview(message.SerializeToString()))
            except WireError as error:
                fix = "give it a shape, and one data value for each element"
                raise layer.spec.error(str(error), "blobs", index, fix) from None
        if blobs:
            if problem := _misfit(layer, blobs, set(range(len(layer.blobs)))):
                fix = "give one blobs block of the right shape for each parameter, or none"
                raise layer.spec.error(f"{problem} in its blobs", "blobs", fix=fix)
            _assign([(layer, {index: blobs[index] for index in owned})])


def _adapted(layer: NetLayer, blobs: _Blobs) -> _Blobs:
    """The stored `blobs`, converted as the layer's fork would on loading them."""
    if layer.kind.adapts_weights is None or list(blobs) != list(range(len(blobs))):
        return blobs
    arrays = layer.kind.adapts_weights([blob.data for blob in blobs.values()], layer.owned.shapes)
    return dict(enumerate(map(StoredBlob, arrays)))


def load_weights(layers: Sequence[NetLayer], path: StrPath, skips_misfits: bool = False) -> None:
    """Load a caffemodel, an HDF5 file or an int8 file into the layers of the same names.

    Stored layers that the net lacks are skipped. A layer whose weights do not fit raises before
    anything is changed, or with `skips_misfits` keeps its own.
    """
    targets, source = _by_name(layers), os.fspath(path)
    entries: list[LayerWeights] = []
    if is_hdf5(source):
        from dragonlite.caffe.formats.hdf5_weights import read_hdf5_weights

        stored, needed = list(read_hdf5_weights(source).items()), _owned(layers)
    else:
        entries = read_caffemodel(source)
        stored = [(entry.name, dict(enumerate(entry.blobs))) for entry in entries]
        needed = {layer: set(range(len(layer.blobs))) for layer in layers}
    weighted = {name for name, blobs in stored if blobs}
    matches = [
        (targets[name], _adapted(targets[name], blobs))
        for name, blobs in stored
        if name in targets and (blobs or name not in weighted)
    ]
    _warn_of_another_fork(layers, entries, source)
    if skips_misfits:
        matches = [(x, blobs) for x, blobs in matches if not _misfit(x, blobs, needed[x])]
    for layer, blobs in matches:
        if problem := _misfit(layer, blobs, needed[layer]):
            raise _mismatch(layer, problem, source)
    _assign(matches)
    load_grids(layers, entries, source)
    _warn_of_missing_weights(layers, matches, weighted, source)


def _warn_of_missing_weights(
    layers: Sequence[NetLayer],
    matches: Sequence[tuple[NetLayer, _Blobs]],
    weighted: set[str],
    source: str,
) -> None:
    """Name the layers that `source` left as they were. `weighted` names those it has blobs for."""

    waiting = [name for name, layer in _by_name(layers).items() if layer.parameters]
    if waiting and weighted.isdisjoint(waiting):
        caution(
            f"{source} has weights for no layer of this net ({', '.join(waiting[:5])}), only for "
            f"({', '.join(sorted(weighted)[:5])}); layers are matched by name"
        )
        return
    loaded = {layer.parameters[index] for layer, blobs in matches for index in blobs}
    if left := [layer.name for layer in layers if not loaded.issuperset(layer.parameters)]:
        more = f" and {len(left) - _MOST_NAMED} more" if len(left) > _MOST_NAMED else ""
        caution(
            f"{source} has no weights for the layers {left[:_MOST_NAMED]}{more}, which keep the "
            "values they had; layers are matched by name"
        )


def _stored(layer: NetLayer, diffs: bool) -> list[StoredBlob]:
    """The layer's blobs to save, in its own shapes, which PERMISSIVE sharing lets differ."""
    stored = []
    for blob, built in zip(layer.blobs, layer.owned.shapes, strict=True):
        shape = built if blob.count == math.prod(built) else blob.shape
        diff = blob.diff_storage.read().reshape(shape) if diffs else None
        stored.append(StoredBlob(blob.data_storage.read().reshape(shape), diff=diff))
    return stored


def save_caffemodel(
    layers: Sequence[NetLayer], name: str, path: StrPath, diffs: bool = False
) -> None:
    write_caffemodel(path, name, [(layer.spec.proto, _stored(layer, diffs)) for layer in layers])


def save_int8(layers: Sequence[NetLayer], path: StrPath) -> None:
    """Write an int8 file. Shared weights stay float32, since each layer may round them its way."""
    from dragonlite.caffe.engine.layer_graph import rounded_parameters
    from dragonlite.caffe.formats.int8 import QuantizedLayer, write_int8

    if not is_quantized(layers):
        message = "no layer of the net runs in int8, so there is no int8 file to write"
        raise NetError(message, fix="quantize it first, if need be with a larger tolerance")
    users = Counter(parameter for layer in layers for parameter in layer.parameters)
    stored = []
    for layer in layers:
        grids, blobs = layer.public._grids, [x.data for x in _stored(layer, diffs=False)]
        axes = rounded_parameters(layer) if grids and isinstance(layer, GraphLayer) else {}
        axes = {n: axis for n, axis in axes.items() if users[layer.parameters[n]] == 1}
        stored.append(QuantizedLayer(layer.name, layer.type, blobs, axes, grids))
    write_int8(path, stored)


def save_hdf5(layers: Sequence[NetLayer], path: StrPath, diffs: bool = False) -> None:
    """Write HDF5 weights. As in Caffe, a shared parameter is stored under its first layer only."""
    from dragonlite.caffe.formats.hdf5_weights import write_hdf5_weights

    named = _by_name(layers)
    stored = {}
    for layer, owned in _owned(layers).items():
        if layer is named[layer.name]:
            stored[layer.name] = _stored(layer, diffs), owned
        elif owned:
            raise layer.spec.error(
                "an earlier layer with weights has this name too, which HDF5 cannot store",
                "name",
                fix="rename one of them",
            )
    write_hdf5_weights(path, stored, diffs)


def share_weights(layers: Sequence[NetLayer], others: Sequence[NetLayer]) -> None:
    targets = _by_name(layers)
    pairs = [(targets[name], other) for name, other in _by_name(others).items() if name in targets]
    for layer, other in pairs:
        mine, theirs = ([blob.shape for blob in each.public.blobs] for each in (layer, other))
        if mine != theirs:
            raise _mismatch(
                layer, f"its parameters have shapes {mine}, but {theirs}", "the other net"
            )
        if [blob.shape for blob in layer.blobs] != [blob.shape for blob in other.blobs]:
            raise layer.spec.error(
                "one net holds its PERMISSIVE parameter in another layer's shape, and the other "
                "does not",
                "param",
                fix="keep the parameter's first user in both nets, or use save and copy_from",
            )
    for layer, other in pairs:
        for parameter, blob in zip(layer.parameters, other.blobs, strict=True):
            parameter.share(blob.data_storage)
