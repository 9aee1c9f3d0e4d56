"""A solver's iterations on a GPU, launched before the last ones have ended."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from dragonlite.backends.cuda.backend import CudaBackend
from dragonlite.caffe.engine.layer_mode import GraphLayer
from dragonlite.caffe.engine.net import Net
from dragonlite.caffe.solving.non_finite import changed_by_a_pass
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.errors import BadIndexError
from dragonlite.runtime.lookahead import Lookahead

#: Passes left on the GPU while the host prepares the next. One to run, and one to follow at once.
PASSES_AHEAD = 2


class RunAhead:
    def __init__(self, backend: CudaBackend, net: Net):
        self.backend, self._net = backend, net
        self._lookahead = Lookahead(backend)
        self.settle = self._lookahead.settle
        # The batch is kept too, to find the layer where a NaN began.
        sources = [x for x in net._assembly.layers if not isinstance(x, GraphLayer)]
        self._batch = [top.data_storage for layer in sources for top in layer.tops]
        self._changed_by_a_pass = changed_by_a_pass(net)

    def iterate(
        self,
        passes: int,
        update: Callable[[], None],
        updated: Sequence[Storage],
        passed: Callable[[float], None],
        failed: Callable[[float, BadIndexError | None], None],
    ) -> None:
        """One of `passed` and `failed` is called later with the loss, unless an earlier one fails.

        `updated` is what `update` changes. It is as it was by the time `failed` is called.
        """
        runner, losses = self._net._runner, list[float]()
        for number in range(passes):
            held = [x.storage for x in self._changed_by_a_pass if x.storage]
            state = [(storage, storage.snapshot()) for storage in held]
            state += [(storage, storage) for storage in (*updated, *self._batch)]
            with self._lookahead.step():
                runner.train_fused(accumulate=number > 0)
                conclude = partial(_conclude, losses, passes, passed, failed)
                self._lookahead.check(runner.loss_factors(), state, conclude)
                if number == passes - 1:
                    update()
            del state  # or the next pass could not have the snapshots' memory
            self.settle(leave=PASSES_AHEAD)


def _conclude(
    losses: list[float],
    passes: int,
    passed: Callable[[float], None],
    failed: Callable[[float, BadIndexError | None], None],
    factors: list[Array],
    has_failed: bool,
    bad_index: BadIndexError | None,
) -> None:
    pairs = zip(factors[::2], factors[1::2], strict=True)
    losses.append(sum(float(np.sum(value * weight)) for value, weight in pairs))
    if has_failed:
        failed(losses[-1], bad_index)
    elif len(losses) == passes:
        passed(sum(losses) / passes)
