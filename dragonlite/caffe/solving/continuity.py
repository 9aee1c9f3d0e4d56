"""Which run state goes into a snapshot, and how ranks come by theirs."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite.caffe.engine.net import Net
from dragonlite.caffe.solving import run_state
from dragonlite.caffe.solving.testing import can_be_shared
from dragonlite.proto import Message, resume_pb2
from dragonlite.runtime.ranks import ALONE


class Continuity:
    """A snapshot holds the start of its iteration, since a resumed run does that one's tests."""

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
        """Unless all ranks call this `together`, it has only this one's state."""
        if self._untested and self._untested[0] == iteration:
            _, state, best = self._untested
        else:
            state, best = run_state.capture(self._nets(), self._losses or losses), self.best
        run = resume_pb2.RunState(version=run_state.VERSION, rank_count=self.ranks.size, best=best)
        for content in (self.ranks if together else ALONE).gather(state.SerializeToString()):
            run.ranks.add().ParseFromString(content)
        return run

    def restore(self, run: Message | None) -> None:
        """With None, as for Caffe's own snapshots, the data and the random numbers just go on."""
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
        """As in Caffe, each `step` smooths the loss afresh; but not the first on resuming."""
        losses, self._losses, self._restored = self._losses, [], None
        return losses
