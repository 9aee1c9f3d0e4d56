"""Chooses, for each pass, between the fused plans and layer mode."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from dragonlite.caffe.engine import debug
from dragonlite.caffe.engine.assembly import Assembly
from dragonlite.caffe.engine.fused import FusedPass
from dragonlite.caffe.engine.hooked import HookedLayer, around_backward, around_forward
from dragonlite.caffe.engine.layer import Layer
from dragonlite.caffe.engine.layer_mode import GraphLayer
from dragonlite.caffe.engine.mode import current_backend
from dragonlite.core.revisions import revisions
from dragonlite.core.storage import Storage
from dragonlite.nn.model import Model

MOMENTS = ("before_forward", "after_forward", "before_backward", "after_backward")


class _Watcher:
    """A blob joins the fused plan once it has been looked at after two passes in a row."""

    def __init__(self, looks: set[Storage]):
        self._looks = looks
        self._previous: set[Storage] | None = None
        self._lent: set[Storage] = set()

    def before_pass(self) -> set[Storage]:
        """The storages to fill. Holding on to an array counts as looking."""
        recent = self._looks | self._lent
        self._looks.clear()
        self._lent = {storage for storage in recent if storage.memory.lent}
        watched = recent & self._previous if self._previous else set()
        self._previous = set() if self._previous is None else recent
        return watched

    def after_pass(self) -> None:
        for storage in self._lent:
            storage.for_reading()  # nothing would tell us when a kept array is read


class Runner:
    """`owner` is the net as a model, whose hooks wrap each pass."""

    def __init__(self, net: Assembly, owner: Model):
        self._net = net
        self._owner = weakref.proxy(owner)
        self._revision = -1
        self._hooked: dict[Layer, HookedLayer] = {}
        self._layers = net.layers
        self._watcher = _Watcher(net.looks)
        self.callbacks: dict[str, list[Callable[[int], object]]] = {
            moment: [] for moment in MOMENTS
        }
        #: Whether to log the size of every blob, which needs layer mode.
        self.debug_info = False
        self._backward_followed = False
        self._losses = [
            [top for top, weight in zip(layer.tops, layer.loss_weights, strict=True) if weight]
            for layer in self._layers
        ]
        #: Losses that are computed in place: a backward pass overwrites the weight in their diffs.
        self._fleeting = {
            top: weight
            for layer in self._layers
            for top, weight in zip(layer.tops, layer.loss_weights, strict=True)
            if weight and top in layer.bottoms
        }

    @property
    def _observed(self) -> bool:
        return bool(self.debug_info or self._hooked or any(self.callbacks.values()))

    def _follow_settings(self) -> None:
        if self._revision != (revision := revisions.latest):
            self._revision = revision
            if self._net.follow_settings():
                self._hooked = {x: HookedLayer(x) for x in self._layers if x.public._hooks}
                for name in ("_forward_stages", "_training_stages", "_without_gradient"):
                    vars(self).pop(name, None)

    def _stages(self, backward: bool) -> list[Layer | FusedPass]:
        """Host layers with no bottoms first; then fused runs of graph layers, between the rest."""
        rest = [layer for layer in self._layers if layer.bottoms or isinstance(layer, GraphLayer)]
        fed = set(rest)
        stages: list[Layer | FusedPass] = [layer for layer in self._layers if layer not in fed]
        kept = {blob.data_storage for blob in (*self._net.outputs, *itertools.chain(*self._losses))}
        for in_graph, run in itertools.groupby(rest, lambda layer: isinstance(layer, GraphLayer)):
            layers = list(run)
            if not in_graph:
                stages += layers
                continue
            later = rest[rest.index(layers[-1]) + 1 :]
            needed = kept | {bottom.data_storage for layer in later for bottom in layer.bottoms}
            stages.append(
                FusedPass([x for x in layers if isinstance(x, GraphLayer)], needed, backward)
            )
        return stages

    @cached_property
    def _forward_stages(self) -> list[Layer | FusedPass]:
        return self._stages(backward=False)

    @cached_property
    def _training_stages(self) -> list[Layer | FusedPass]:
        return self._stages(backward=True)

    @cached_property
    def _without_gradient(self) -> list[Storage]:
        """The diffs of the parameters that no backward pass writes."""
        reached = self._net.reached
        return [p.blob.diff_storage for p in self._net.parameters if p.tensor not in reached]

    def _run_fused(
        self, stages: Sequence[Layer | FusedPass], wanted: Sequence[Storage], accumulate: bool
    ) -> None:
        backend, watched = current_backend(), self._watcher.before_pass().union(wanted)
        for stage in stages:
            if isinstance(stage, FusedPass):
                stage.run(backend, watched, accumulate)
            else:
                stage.forward(backend)
        self._watcher.after_pass()

    def forward(self, start: int, end: int, wanted: Sequence[Storage] = ()) -> None:
        """Run layers `start` to `end`, both included."""
        self._follow_settings()
        if not self._owner._hooks:  # a context manager costs a small net several per cent
            self._forward(start, end, wanted)
            return
        with around_forward(self._owner._hooks, self._net.inputs, self._net.outputs):
            self._forward(start, end, wanted)

    def _forward(self, start: int, end: int, wanted: Sequence[Storage]) -> None:
        whole = (start, end) == (0, len(self._layers) - 1)
        # A backward pass would only replay a fused one, so a loop of both stays in layer mode.
        if whole and not self._backward_followed and not self._observed:
            self._run_fused(self._forward_stages, wanted, accumulate=False)
        else:
            for index in range(start, end + 1):
                self._call("before_forward", index)
                layer = self._layers[index]
                self._hooked.get(layer, layer).forward(current_backend())
                if self.debug_info:
                    debug.log_forward(layer)
                self._call("after_forward", index)
        self._backward_followed = False
        if self._fleeting:
            self._restore_loss_weights(start, end)

    def backward(self, start: int, end: int) -> None:
        """Run layers `start` down to `end`, both included."""
        with around_backward(self._owner._hooks, self._net.inputs, self._net.outputs):
            self._backward(start, end)

    def _backward(self, start: int, end: int) -> None:
        self._backward_followed = True
        for index in range(start, end - 1, -1):
            self._call("before_backward", index)
            if (layer := self._layers[index]).needs_backward:
                self._hooked.get(layer, layer).backward(current_backend())
                if self.debug_info:
                    debug.log_backward(layer)
            self._call("after_backward", index)
        if self.debug_info and (start, end) == (len(self._layers) - 1, 0):
            debug.log_norms(self._net.parameters)

    def forward_backward(self, accumulate: bool) -> float:
        """One pass of training. Without `accumulate`, the parameters' diffs start from zero."""
        last = len(self._layers) - 1
        if not self.fuses_training():
            if not accumulate:
                self.clear_parameter_diffs()
            self._backward_followed = True
            self.forward(0, last)
            loss = self.loss(0, last)
            self.backward(last, 0)
            return loss
        self.train_fused(accumulate)
        return self.loss(0, last)

    def fuses_training(self) -> bool:
        self._follow_settings()
        on_host = any(layer.bottoms and not isinstance(layer, GraphLayer) for layer in self._layers)
        return not (on_host or self._observed or self._fleeting or self._owner._hooks)

    def train_fused(self, accumulate: bool) -> None:
        if not accumulate:
            for storage in self._without_gradient:
                storage.clear()
        self._run_fused(self._training_stages, (), accumulate)

    def loss_factors(self) -> list[Storage]:
        """Each loss, followed by its weight."""
        tops = itertools.chain(*self._losses)
        return [storage for top in tops for storage in (top.data_storage, top.diff_storage)]

    def _restore_loss_weights(self, start: int, end: int) -> None:
        for top in itertools.chain(*self._losses[start : end + 1]):
            if top in self._fleeting:
                top.diff_storage.write(np.full(top.shape, self._fleeting[top]))

    def clear_parameter_diffs(self) -> None:
        for parameter in self._net.parameters:
            parameter.blob.diff_storage.clear()

    def loss(self, start: int, end: int) -> float:
        """As in Caffe, a loss's diff holds its weight."""
        tops = itertools.chain(*self._losses[start : end + 1])
        return sum(float(np.sum(top.data_storage.read() * top.diff_storage.read())) for top in tops)

    def _call(self, moment: str, index: int) -> None:
        for callback in self.callbacks[moment]:
            callback(index)
