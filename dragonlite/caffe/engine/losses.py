"""A net's loss: the sum of some tops, each times the weight that its diff holds, as in Caffe."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage


class Losses:
    def __init__(self, layers: Sequence[NetLayer]):
        found = [
            (number, top, weight)
            for number, layer in enumerate(layers)
            for top, weight in zip(layer.tops, layer.loss_weights, strict=True)
            if weight
        ]
        #: A (layer number, top) pair for each top that has a loss weight.
        self.tops = [(number, top) for number, top, _ in found]
        # A backward pass overwrites the diff of a loss that is computed in place.
        self._in_place = {
            top: Storage.of(np.array(weight, np.float32))
            for number, top, weight in found
            if top in layers[number].bottoms
        }
        self.any_in_place = bool(self._in_place)

    def factors(self, layers: range) -> list[Storage]:
        """Each loss of the layers with these numbers, followed by its weight."""
        tops = (top for number, top in self.tops if number in layers)
        return [
            x
            for top in tops
            for x in (top.data_storage, self._in_place.get(top) or top.diff_storage)
        ]

    def restore_weights(self, layers: range) -> None:
        """Write the loss weight back into the diff of each loss that is computed in place."""
        for number, top in self.tops if self._in_place else ():
            if number in layers and top in self._in_place:
                top.diff_storage.write(np.broadcast_to(self._in_place[top].read(), top.shape))


def total_loss(factors: Sequence[Array]) -> float:
    """The loss, from the values of `Losses.factors`."""
    pairs = zip(factors[::2], factors[1::2], strict=True)
    return sum(float((value * weight).sum()) for value, weight in pairs)
