"""What Caffe's snapshots lack: positions in the data, random counters and recurrent state."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from dragonlite.caffe.data import MemorySource
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.engine.layer import NetLayer, SourceLayer
from dragonlite.caffe.engine.net import Net, engine_of
from dragonlite.caffe.formats.stored_blob import MAX_AXES
from dragonlite.errors import FormatError
from dragonlite.proto import Message, resume_pb2
from dragonlite.runtime.ranks import Ranks

VERSION = 1
# The gap between ranks' random keys: 2**32 over the golden ratio, so any count is well spread.
_KEY_SPACING = 0x9E3779B9

#: The training net and then the test nets, each with the ranks that share its data.
Nets: TypeAlias = Sequence[tuple[Net, Ranks]]


class NewerVersionError(FormatError):
    """A snapshot from a newer DragonLite. Unlike a damaged one, it must not be passed over."""


def parse(content: bytes) -> Message:
    try:
        run = resume_pb2.RunState.FromString(content)
    except (DecodeError, UnicodeDecodeError):
        run = resume_pb2.RunState()
    if run.version > VERSION:
        raise NewerVersionError(
            f"its run state has version {run.version}, and this DragonLite reads up to {VERSION}",
            fix="upgrade DragonLite, or load only the .caffemodel",
        )
    arrays = (array for rank in run.ranks for layer in rank.layers for array in layer.carried)
    fit = all(
        len(a.shape) <= MAX_AXES and 4 * math.prod(a.shape) == len(a.values) > 0 for a in arrays
    )
    if not (run.version and run.ranks and fit):
        raise FormatError("its run state is corrupt", fix="copy it again, or use an earlier one")
    return run


def _stateful(nets: Nets) -> Iterator[tuple[int, NetLayer, Ranks]]:
    for number, (net, ranks) in enumerate(nets):
        for layer in engine_of(net).layers:
            if isinstance(layer, SourceLayer) or layer.owned.stream or layer.owned.carried:
                yield number, layer, ranks


def capture(nets: Nets, losses: Sequence[float]) -> Message:
    """This rank's `RankState`: its recent `losses`, and the state of each layer that has any."""
    state = resume_pb2.RankState(losses=losses)
    for number, layer, _ in _stateful(nets):
        entry = state.layers.add(net=number, name=layer.name)
        if isinstance(layer, SourceLayer):
            # Samples, not batches, so that the place outlasts a change of batch_size.
            place, batch_size = layer.source.place, layer.source.shapes[0][0]
            entry.data_key, entry.samples = place.key, place.first_sample(batch_size)
        if stream := layer.owned.stream:
            entry.random_key, entry.random_counter = stream.read().tolist()
        for values in (storage.read() for storage in layer.owned.carried if storage.nbytes):
            entry.carried.add(shape=values.shape, values=values.astype("<f4").tobytes())
    return state


def apply(run: Message, nets: Nets, ranks: Ranks) -> list[float]:
    """Take up this rank's state, and return its losses. Layers are matched by name.

    If the run had another number of ranks, each starts from the state of the first.
    """
    own = run.rank_count == ranks.size and ranks.rank < len(run.ranks)
    state = run.ranks[ranks.rank if own else 0]
    entries: defaultdict[tuple[int, str], deque[Message]] = defaultdict(deque)
    for entry in state.layers:
        entries[entry.net, entry.name].append(entry)
    for number, layer, sharing in _stateful(nets):
        if not (matches := entries[number, layer.name]):
            continue
        entry, shift = matches.popleft(), 0 if own else sharing.rank
        if isinstance(layer, SourceLayer) and entry.HasField("samples"):
            batch = entry.samples // layer.source.shapes[0][0]
            if isinstance(layer.source, MemorySource):  # a script gives each rank its own arrays
                layer.source.place = Place(batch=batch)
            else:
                layer.source.place = Place(entry.data_key, batch + shift, sharing.size)
        if (stream := layer.owned.stream) and entry.HasField("random_key"):
            key = (entry.random_key + shift * _KEY_SPACING) % 2**32
            stream.write(np.array([key, entry.random_counter], np.uint32))
        for storage in layer.owned.carried:
            storage.clear()
        for storage, array in zip(layer.owned.carried, entry.carried, strict=False):
            storage.write(np.frombuffer(array.values, "<f4").reshape(array.shape))
    return list(state.losses)
