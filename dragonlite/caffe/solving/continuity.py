"""The run state that a snapshot saves, and how each rank gets its part back."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite.caffe.engine.net import Net
from dragonlite.caffe.solving import run_state
from dragonlite.caffe.solving.testing import can_be_shared
from dragonlite.proto import Message, resume_pb2
from dragonlite.runtime.ranks import ALONE


class Continuity:
    """Captures and restores the run state of a solver's nets.

    A snapshot holds the state from before its iteration's tests, since a resumed run repeats them.
    """

    def __init__(self, net: Net, test_nets: Sequence[Net]):
        self._net, self._test_nets = net, test_nets
        self.ranks = ALONE
        #: The record of the best test.
        self.best: Message = resume_pb2.Best()
        #: An iteration, and this rank's state and the record as they were before its tests.
        self._untested: tuple[int, Message, Message] | None = None
        #: What was restored, until the next step begins.
        self._restored: Message | None = None
        self._losses: list[float] = []

    def _nets(self) -> run_state.Nets:
        tests = [(net, self.ranks if can_be_shared(net) else ALONE) for net in self._test_nets]
        return [(self._net, self.ranks), *tests]

    def before_tests(self, iteration: int, losses: Sequence[float]) -> None:
        self._untested = iteration, run_state.capture(self._nets(), losses), self.best

    def run_state(self, iteration: int, losses: Sequence[float], together: bool) -> Message:
        """The `RunState` for a snapshot. Unless all ranks call `together`, it has only this one."""
        if self._untested and self._untested[0] == iteration:
            _, state, best = self._untested
        else:
            state, best = run_state.capture(self._nets(), self._losses or losses), self.best
        run = resume_pb2.RunState(version=run_state.VERSION, rank_count=self.ranks.size, best=best)
        for content in (self.ranks if together else ALONE).gather(state.SerializeToString()):
            run.ranks.add().ParseFromString(content)
        return run

    def restore(self, run: Message | None) -> None:
        """Take up a snapshot's `run`. Caffe's have none: data and random numbers then go on."""
        self._untested, self._restored = None, run
        self._losses = run_state.apply(run, self._nets(), self.ranks) if run else []
        self.best = run.best if run else resume_pb2.Best()

    def share_out(self) -> None:
        """Every rank takes its part of what rank 0 has restored, or else goes on from rank 0."""
        run = self._restored
        if run is None:
            state = run_state.capture(self._nets(), ())
            run = resume_pb2.RunState(version=run_state.VERSION, ranks=[state], best=self.best)
        content = b"" if self.ranks.rank else run.SerializeToString()
        self.restore(run_state.parse(self.ranks.gather(content)[0]))

    def take_losses(self) -> list[float]:
        """The losses that smoothing starts from: the restored ones once, and after that none.

        As in Caffe, each call of `step` smooths the loss afresh.
        """
        losses, self._losses, self._restored = self._losses, [], None
        return losses
