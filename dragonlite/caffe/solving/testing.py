"""One test of a net, with its batches shared out among the ranks."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dragonlite.caffe.data import MemorySource
from dragonlite.caffe.engine.graph_layer import GraphLayer
from dragonlite.caffe.engine.layer import NetLayer, SourceLayer
from dragonlite.caffe.engine.net import Net, engine_of
from dragonlite.caffe.solving.progress import Output
from dragonlite.core.memory import Array
from dragonlite.runtime.ranks import Ranks


class Scores(NamedTuple):
    loss: float
    outputs: list[Output]


def can_be_shared(net: Net) -> bool:
    """Not if a script feeds the net, or if a layer may remember the batches that came before."""
    return all(map(_is_forgetful, engine_of(net).layers))


def _is_forgetful(layer: NetLayer) -> bool:
    if isinstance(layer, SourceLayer):
        return not isinstance(layer.source, MemorySource)
    if isinstance(layer, GraphLayer):
        return not layer.owned.carried
    return layer.kind.synthetic


def forward(net: Net) -> float:
    engine = engine_of(net)
    engine.turn.run(engine.forward, engine.whole)
    return engine.loss(engine.whole)


def _arrays(net: Net) -> list[Array]:
    return [net.blobs[name].data_storage.read() for name in net.outputs]


def outputs_of(net: Net, arrays: list[Array] | None = None) -> list[Output]:
    return [
        Output(name, value, net.blob_loss_weights[name])
        for name, array in zip(net.outputs, arrays or _arrays(net), strict=True)
        for value in np.ravel(array).tolist()
    ]


def _share(net: Net, count: int, ranks: Ranks) -> int:
    """How many of the next `count` batches are this rank's."""
    if ranks.size == 1 or not can_be_shared(net):
        return 0 if ranks.rank else count
    sources = (x.source for x in engine_of(net).layers if isinstance(x, SourceLayer))
    following = next((source.place.batch for source in sources), ranks.rank)
    places = [int(place) for place in ranks.gather(b"%d" % following)]
    # The rank that is next in the data goes first, so the last test's leftovers are not skipped.
    turn = sorted(range(ranks.size), key=places.__getitem__).index(ranks.rank)
    return len(range(turn, count, ranks.size))


def run_test(net: Net, count: int, ranks: Ranks, stopping: Callable[[], bool]) -> Scores | None:
    """The means over `count` batches, or None if a rank was told to stop."""
    loss, means = 0.0, [np.zeros(()) for _ in net.outputs]
    interrupted = False
    for _ in range(_share(net, count, ranks)):
        if interrupted := stopping():
            break
        loss += forward(net) / count
        means = [
            mean + x.astype(float) / count for mean, x in zip(means, _arrays(net), strict=True)
        ]
    if ranks.size > 1:
        mine = json.dumps([interrupted, loss, *(mean.tolist() for mean in means)])
        flags, losses, *parts = zip(*map(json.loads, ranks.gather(mine.encode())), strict=True)
        interrupted, loss = any(flags), sum(losses)
        means = [sum(map(np.array, part), np.zeros(())) for part in parts]
    return None if interrupted else Scores(loss, outputs_of(net, means) if count > 0 else [])
