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
from dragonlite.errors import ShapeError
from dragonlite.runtime.ranks import Ranks


class Scores(NamedTuple):
    loss: float
    outputs: list[Output]
    #: For each output that scores detections, the average precision of each class.
    precisions: dict[str, dict[int, float]]


def can_be_shared(net: Net) -> bool:
    """Whether ranks can divide the batches of a test among them.

    They cannot if a script feeds the net, or if a layer may remember earlier batches.
    """
    return all(map(_is_forgetful, engine_of(net).layers))


def _is_forgetful(layer: NetLayer) -> bool:
    """Whether the layer's tops depend only on its bottoms or on its place in the data."""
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


class Tally:
    """A net's outputs over one test: their sums, or all the rows of scored detections."""

    def __init__(self, net: Net, ap_version: str = "Integral", all_detect: bool = False):
        """With `all_detect`, every output with rows of 5 counts as scored detections."""
        self._net, self._version, self._batches = net, ap_version, 0
        scored = {x.name for y in engine_of(net).layers if y.kind.scores_detections for x in y.tops}
        self._rows: dict[str, list[Array]] = {
            name: []
            for name in net.outputs
            if name in scored or (all_detect and net.blobs[name].shape[-1:] == (5,))
        }
        self._sums = {name: np.zeros(()) for name in net.outputs}

    def add(self) -> list[Output]:
        """Add the net's present outputs to the tally, and return those that will be averaged."""
        plain = []
        for name, values in zip(self._net.outputs, _arrays(self._net), strict=True):
            if name in self._rows:
                self._rows[name].append(values.reshape(-1, 5).astype(float))
                continue
            if self._batches and self._sums[name].size != values.size:
                raise ShapeError(
                    f"output {name!r} has {values.size} values in batch {self._batches}, but had"
                    f" {self._sums[name].size}, so it has no mean",
                    fix="reduce it to a fixed size, or end it with a Silence layer",
                )
            self._sums[name] = self._sums[name] + values.ravel().astype(float)
            plain += [Output(name, value, 0) for value in values.ravel().tolist()]
        self._batches += 1
        return plain

    def figures(self, count: int) -> tuple[list[Array], dict[str, dict[int, float]]]:
        """Each output's share of a mean over `count` batches, or its mAP; and each class's AP."""
        means, classes = {name: x / max(count, 1) for name, x in self._sums.items()}, {}
        for name, rows in self._rows.items():
            from dragonlite.caffe.forks.ssd.precision import precisions

            mean, classes[name] = precisions(np.vstack([np.empty((0, 5)), *rows]), self._version)
            means[name] = np.array(mean)
        return list(means.values()), classes


def run_test(
    tally: Tally, net: Net, count: int, ranks: Ranks, stopping: Callable[[], bool]
) -> Scores | None:
    """The means over `count` batches, or None if a rank was told to stop."""
    loss, interrupted = 0.0, False
    for _ in range(_share(net, count, ranks)):
        if interrupted := stopping():
            break
        loss += forward(net) / count
        tally.add()
    means, classes = tally.figures(count)
    if ranks.size > 1:
        mine = json.dumps([interrupted, loss, *(mean.tolist() for mean in means)])
        flags, losses, *parts = zip(*map(json.loads, ranks.gather(mine.encode())), strict=True)
        interrupted, loss = any(flags), sum(losses)
        means = [sum(map(np.array, part), np.zeros(())) for part in parts]
    return (
        None if interrupted else Scores(loss, outputs_of(net, means) if count > 0 else [], classes)
    )
