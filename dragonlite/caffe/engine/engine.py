"""Runs a net's passes as segments. Solvers and tools use a net through this, by `engine_of`."""

from __future__ import annotations

import weakref
from collections.abc import Container, Sequence, Set

from dragonlite.backends.base import Backend
from dragonlite.base.recent import Recent
from dragonlite.base.turns import WatchedTurn
from dragonlite.caffe.engine.assembly import Assembly
from dragonlite.caffe.engine.graph_layer import GraphLayer
from dragonlite.caffe.engine.habits import Habits
from dragonlite.caffe.engine.layer import InputLayer, NetLayer
from dragonlite.caffe.engine.losses import Losses, total_loss
from dragonlite.caffe.engine.mode import current_backend
from dragonlite.caffe.engine.observers import Observers, around_net
from dragonlite.core.revisions import revisions
from dragonlite.core.storage import Storage
from dragonlite.graph.scopes import chooses_to_recompute
from dragonlite.nn.model import Model
from dragonlite.runtime.executable import Alarm
from dragonlite.runtime.operations import HostCall, Operation
from dragonlite.runtime.passes import Passes
from dragonlite.runtime.schedule import Schedule, Scheduler, Stage, operations_in
from dragonlite.runtime.segment import Segment
from dragonlite.runtime.segment_metadata import Way

# Schedules kept for different ranges of layers. A script may well stop at each layer in turn.
_KEPT_SCHEDULES = 512

REPLICA_FIX = "give each thread its own net.replica(), or one may get another's input or result"


class Engine:
    """Runs a net's layers. `owner` is the net as a model, whose hooks wrap each pass."""

    def __init__(self, net: Assembly, owner: Model):
        self._net, self._owner = net, weakref.proxy(owner)
        self.name, self.layers, self.parameters = net.name, net.layers, net.parameters
        self.phase = net.definition.phase
        #: The parameters that a backward pass gives a gradient.
        self.reached = net.reached
        #: The tops of the Input and data layers, in order.
        self.feeds = net.feeds
        #: Whoever runs or reshapes the net does so through this.
        self.turn = WatchedTurn("net", REPLICA_FIX)
        self.observers, self.losses = Observers(net.layers), Losses(net.layers)
        self.whole = range(len(net.layers))
        self._state = net.state()
        self._recomputes = chooses_to_recompute()
        self._revision = -1
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Forget all that was compiled for the old settings."""
        results = [*self._net.outputs, *(top for _, top in self.losses.tops)]
        wanted = {blob.data_storage for blob in results}
        self._scheduler = Scheduler(self.layers, wanted, recomputes=self._recomputes)
        self._schedules: Recent[object, Schedule] = Recent(_KEPT_SCHEDULES)
        self._cleared: tuple[Schedule | None, list[Storage]] = None, []
        self._habits = Habits(self._net.looks)
        self._passes = Passes(self._scheduler, self._habits.wish_for_cuts)
        self.observers.take_up_hooks()
        self._settings = self._net.settings

    def _follow_settings(self) -> None:
        if self._revision != (revision := revisions.latest):
            self._net.follow_settings()
            if self._settings is not self._net.settings:
                self._start_afresh()
            self._revision = revision

    def _schedule(self, layers: range) -> Schedule:
        key = layers.start, layers.stop, self._habits.cuts, self.observers.everywhere
        return self._schedules.find(key, self._new_schedule, layers)

    def _new_schedule(self, layers: range) -> Schedule:
        cuts = self.observers.cuts() | self._habits.cuts
        return self._scheduler.schedule(self.layers[layers.start : layers.stop], cuts)

    @property
    def state(self) -> list[Storage]:
        """What a pass changes for good: running statistics, random counters, recurrent state."""
        return [x.storage for x in self._state if x.storage]

    def reshape(self) -> None:
        for layer in self.layers:
            (self._scheduler.alone(layer) if isinstance(layer, GraphLayer) else layer).reshape()

    def loss(self, layers: range) -> float:
        return total_loss([storage.read() for storage in self.losses.factors(layers)])

    def clear_parameter_diffs(self) -> None:
        for parameter in self.parameters:
            parameter.blob.diff_storage.zero()

    def forward(
        self, layers: range, wanted: Sequence[Storage] = (), backend: Backend | None = None
    ) -> None:
        """Run the layers with these numbers. `wanted` is about to be looked at."""
        if self._revision != revisions.latest:
            self._follow_settings()
        habits = self._habits
        habits.before_forward(layers.start)
        stages = self._schedule(layers).stages
        if layers.start:  # what these layers read should be there next time, whatever runs first
            habits.note_reads(x for stage in stages for x in stage.inputs)
        way = Way.SPLIT if habits.saves else Way.FORWARD
        self._forward(stages, backend or current_backend(), way, habits.watched.union(wanted))
        if self.losses.any_in_place:
            self.losses.restore_weights(layers)
        habits.after_pass()

    def backward(self, layers: range) -> None:
        """Go back through the layers with these numbers, from the last to the first."""
        self._habits.note_backward()
        self._net.naming.forget_gradients()
        self._backward(layers, current_backend(), set())
        self._habits.after_pass()

    def forward_backward(
        self, accumulate: bool, alarms: list[Alarm] | None = None, backend: Backend | None = None
    ) -> None:
        """One pass of training. Without `accumulate`, the parameters' diffs start from zero.

        Bad indices go into `alarms`, if the net `trains_in_one_program`.
        """
        self._follow_settings()
        habits, backend = self._habits, backend or current_backend()
        habits.before_forward(0)
        self._net.naming.forget_gradients()
        schedule, keep = self._schedule(self.whole), habits.watched
        stages, owners = schedule.stages, () if accumulate else schedule.sole_writers
        if not accumulate:
            for diff in self._diffs_to_clear(schedule):
                diff.zero()
        self.losses.restore_weights(self.whole)
        if final := self._fused_ending(stages):
            self._forward(stages[:-1], backend, Way.SPLIT, keep, owners)
            self._passes.run(final, backend, Way.FUSED, keep, final not in owners, alarms)
            if any(map(_has_gradients, stages[:-1])):
                self._backward(self.whole, backend, set(final.operations), owners)
        else:
            self._forward(stages, backend, Way.SPLIT, keep, owners)
            self._backward(self.whole, backend, set(), owners)
        habits.after_pass()

    def _diffs_to_clear(self, schedule: Schedule) -> list[Storage]:
        """The parameters' diffs, but for those that a segment is about to replace."""
        if self._cleared[0] is not schedule:
            replaced = {x for segment in schedule.sole_writers for x in segment.parameter_gradients}
            diffs = (parameter.blob.diff_storage for parameter in self.parameters)
            self._cleared = schedule, [diff for diff in diffs if diff not in replaced]
        return self._cleared[1]

    def _fused_ending(self, stages: Sequence[Stage]) -> Segment | None:
        """The last stage, if no Python stands between its forward and its backward pass."""
        final = stages[-1] if stages else None
        if not isinstance(final, Segment) or self._owner._hooks or self.observers.everywhere:
            return None
        return None if final.operations[0] in self.observers.hooks else final

    def trains_in_one_program(self) -> bool:
        """Whether a pass of training is one program, with no Python but what comes before it."""
        self._follow_settings()
        stages = self._schedule(self.whole).stages
        return bool(self._fused_ending(stages)) and all(
            isinstance(stage, HostCall) and not _has_gradients(stage) for stage in stages[:-1]
        )

    def trains_without_python(self, gradients: Set[Storage | None]) -> bool:
        """Whether one program is all that gives these gradients, with no data layer."""
        schedule = self._schedule(self.whole)
        return (
            all(isinstance(stage, InputLayer) for stage in schedule.stages[:-1])
            and gradients.isdisjoint(self._diffs_to_clear(schedule))
            and not self.losses.any_in_place
        )

    def forward_alone(self, layer: NetLayer) -> None:
        """Run one layer by itself, with no hook or callback."""
        (stage,) = self._scheduler.schedule([layer]).stages
        self._passes.run(stage, current_backend(), Way.SPLIT)

    def backward_alone(self, layer: NetLayer) -> None:
        self._passes.backward(layer, current_backend())

    def _forward(
        self,
        stages: Sequence[Stage],
        backend: Backend,
        way: Way,
        keep: Set[Storage],
        overwriting: Container[Segment] = (),
    ) -> None:
        run, observers = self._passes.run, self.observers
        if not (self._owner._hooks or observers.hooks or observers.everywhere):
            for stage in stages:  # a context manager costs a small net several per cent
                run(stage, backend, way, keep, stage not in overwriting)
            return
        with around_net("forward", self._owner._hooks, self._net.inputs, self._net.outputs):
            for stage in stages:
                first, *others = operations_in(stage)
                if others:
                    run(stage, backend, way, keep, stage not in overwriting)
                else:
                    with observers.around_forward(first):
                        run(stage, backend, Way.SPLIT)

    def _backward(
        self,
        numbers: range,
        backend: Backend,
        done: set[Operation],
        overwriting: Container[Segment] = (),
    ) -> None:
        layers, observers = self.layers[numbers.start : numbers.stop], self.observers
        fusable, keep = () if observers.everywhere else set(layers), self._habits.watched
        with around_net("backward", self._owner._hooks, self._net.inputs, self._net.outputs):
            for layer in reversed(layers):
                if not fusable or layer in observers.hooks:
                    with observers.around_backward(layer):
                        if layer.needs_backward:
                            self._passes.backward(layer, backend)
                elif layer.needs_backward and layer not in done:
                    done.update(self._passes.backward(layer, backend, fusable, keep, overwriting))
            if observers.debug_info and numbers == self.whole:
                observers.log_norms(self.parameters)


def _has_gradients(stage: Stage) -> bool:
    """False for a source of data, even though `force_backward` marks it for a backward pass."""
    return stage.needs_backward and bool(stage.inputs or stage.parameter_gradients)
