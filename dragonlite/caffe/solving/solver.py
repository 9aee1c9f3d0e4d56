"""The training loop, in Caffe's order."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dragonlite.caffe.mode import current_backend
from dragonlite.caffe.net import Net
from dragonlite.caffe.solving import snapshots
from dragonlite.caffe.solving.progress import Output, Progress
from dragonlite.caffe.solving.rates import Schedule
from dragonlite.caffe.solving.rules import updater_for
from dragonlite.caffe.solving.settings import SolverSettings
from dragonlite.errors import NonFiniteError
from dragonlite.files import StrPath
from dragonlite.graph.memory import Array
from dragonlite.graph.seeds import set_random_seed
from dragonlite.graph.storage import Storage
from dragonlite.runtime.update import UpdatePlan


class Solver:
    """Trains `net`, and tests `test_nets`, as a solver prototxt says."""

    #: A subclass's rule, which overrides the prototxt's `type`.
    _rule: str | None = None

    def __init__(self, solver_file: StrPath | SolverSettings):
        self._settings = settings = (
            solver_file if isinstance(solver_file, SolverSettings) else SolverSettings(solver_file)
        )
        self.param = p = settings.proto
        self.iter = 0
        self.progress = Progress()
        #: Set by a signal handler or a callback: "stop" or "snapshot", after this iteration.
        self.request: str | None = None
        self._schedule = Schedule(settings)
        self._updater = updater_for(settings, self._rule or settings.type)
        if p.snapshot:
            snapshots.check_writable(settings)
        if p.random_seed >= 0:
            set_random_seed(p.random_seed)
        self.net = Net._from_definition(settings.train_net())
        self.test_nets = [Net._from_definition(net) for net in settings.test_nets()]
        for net in (self.net, *self.test_nets):
            for path in (path.strip() for paths in p.weights for path in paths.split(",")):
                net.copy_from(path)

        for net in self.test_nets:
            net._runner.debug_info = p.debug_info
        self._updater.always_counted = self.net._assembly.reached
        for x in self.net._assembly.parameters:
            if x.differentiable:
                self._updater.append((x.tensor, x.gradient), x.lr_mult, x.decay_mult)
        self._update: UpdatePlan | None = None
        self._callbacks: list[tuple[Callable[[], Any], Callable[[], Any]]] = []
        self._losses: deque[float] = deque()
        self._last_display = time.perf_counter(), 0

    @property
    def lr(self) -> float:
        """The learning rate at this iteration."""
        return self._schedule.rate(self.iter)

    def step(self, iters: int) -> None:
        p = self.param
        self._schedule.check()
        self._losses = deque(maxlen=p.average_loss)
        self._last_display = time.perf_counter(), self.iter
        for _ in range(iters):
            if self._due(p.test_interval) and (self.iter > 0 or p.test_initialization):
                self._test_all()
            if self.request == "stop":
                break
            self._iterate()
            if self._due(p.snapshot) or self.request == "snapshot":
                self.snapshot()
            if self.request == "snapshot":
                self.request = None

    def solve(self, resume_file: StrPath | None = None) -> None:
        """Train up to `max_iter`, then snapshot and test."""
        p = self.param
        self._schedule.check()
        if p.snapshot_after_train:
            snapshots.check_writable(self._settings)
        self.progress.note(f"Solving {self.net._name}")
        self.progress.note(f"Learning Rate Policy: {p.lr_policy}")
        if resume_file is not None:
            self.progress.note(f"Restoring previous solver status from {resume_file}")
            self.restore(resume_file)
        self.step(p.max_iter - self.iter)
        if p.snapshot_after_train and not self._due(p.snapshot):
            self.snapshot()
        if self.request == "stop":
            self.request = None
            self.progress.note("Optimization stopped early.")
            return
        if self._due(p.display):
            self._losses.append(self._forward(self.net))
            self.progress.note(f"Iteration {self.iter}, loss = {self._smoothed_loss():g}")
        if self._due(p.test_interval):
            self._test_all()
        self.progress.note("Optimization Done.")

    def apply_update(self) -> None:
        """Update the weights from their diffs, which then hold the step that was taken."""
        self._apply(self.lr)

    def add_callback(
        self, on_start: Callable[[], Any], on_gradients_ready: Callable[[], Any]
    ) -> None:
        self._callbacks.append((on_start, on_gradients_ready))

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    def snapshot(self) -> None:
        step = self._schedule.current_step
        snapshots.save(
            self._settings, self.net, self._history(), self.iter, step, self.progress.note
        )

    def restore(self, state_file: StrPath) -> None:
        state = snapshots.restore(state_file, self.net, self._history())
        self.iter, self._schedule.current_step = state.iteration, state.current_step

    def _history(self) -> list[Storage]:
        """In the file's order: every parameter's first array, then every second."""
        arrays = [self._updater.history(x.tensor) for x in self.net._assembly.parameters]
        return [storage for slot in zip(*arrays, strict=True) for storage in slot]

    def _due(self, interval: int) -> bool:
        return interval > 0 and self.iter % interval == 0

    def _smoothed_loss(self) -> float:
        return sum(self._losses) / len(self._losses)

    def _iterate(self) -> None:
        p, runner = self.param, self.net._runner
        runner.debug_info = p.debug_info and self._due(p.display)
        if self._callbacks:
            runner.clear_parameter_diffs()
        for on_start, _ in self._callbacks:
            on_start()
        passes = (runner.forward_backward(bool(i or self._callbacks)) for i in range(p.iter_size))
        loss = sum(passes) / p.iter_size
        if not math.isfinite(loss):
            raise NonFiniteError(
                f"the loss is {loss} at iteration {self.iter}, so the weights were not updated",
                origin=self._settings.source.child("base_lr").origin(),
                fix="lower base_lr, set clip_gradients, or look for NaN in the data",
            )
        self._losses.append(loss)
        rate = self.lr
        if self._due(p.display):
            self._display(rate)
        for _, on_gradients_ready in self._callbacks:
            on_gradients_ready()
        self._apply(rate)
        self.progress.stepped(self.iter, loss)

    def _apply(self, rate: float) -> None:
        pairs = self._updater.pairs
        if weights := [weight.storage for weight, _ in pairs if weight.storage]:
            if self._update is None or self._update.weights != weights:  # as after sharing
                diffs = [gradient.storage for _, gradient in pairs if gradient.storage]
                self._update = UpdatePlan(self._updater, weights, diffs, leave_steps=True)
            self._updater.base_lr, self._updater.iteration = rate, self.iter
            self._update(current_backend())
        self.iter += 1

    def _display(self, rate: float) -> None:
        (then, done), now = self._last_display, time.perf_counter()
        speed = (self.iter - done) / (now - then or 1)
        timing = f"{speed:g} iter/s, {now - then:g}s/{self.param.display} iters"
        self._last_display = now, self.iter
        outputs = _outputs(self.net, _output_arrays(self.net))
        self.progress.displayed(self.iter, timing, self._smoothed_loss(), outputs, rate)

    def _forward(self, net: Net) -> float:
        last = len(net.layers) - 1
        net._runner.forward(0, last)
        return net._runner.loss(0, last)

    def _test_all(self) -> None:
        for index, (net, count) in enumerate(
            zip(self.test_nets, self.param.test_iter, strict=True)
        ):
            self.progress.testing(self.iter, index)
            net.share_with(self.net)
            loss, means = 0.0, [np.zeros(()) for _ in net.outputs]
            for _ in range(count):
                if self.request == "stop":
                    self.progress.note("Test interrupted.")
                    return
                loss += self._forward(net) / count
                arrays = zip(means, _output_arrays(net), strict=True)
                means = [mean + values.astype(float) / count for mean, values in arrays]
            if self.param.test_compute_loss:
                self.progress.note(f"Test loss: {loss:g}")
            self.progress.tested(self.iter, index, _outputs(net, means) if count else [])


def _output_arrays(net: Net) -> list[Array]:
    return [net.blobs[name].data_storage.read() for name in net.outputs]


def _outputs(net: Net, arrays: Sequence[Array]) -> list[Output]:
    return [
        Output(name, value, net.blob_loss_weights[name])
        for name, array in zip(net.outputs, arrays, strict=True)
        for value in np.ravel(array).tolist()
    ]


class SGDSolver(Solver):
    _rule = "SGD"


class NesterovSolver(SGDSolver):
    _rule = "Nesterov"


class AdaGradSolver(SGDSolver):
    _rule = "AdaGrad"


class RMSPropSolver(SGDSolver):
    _rule = "RMSProp"


class AdaDeltaSolver(SGDSolver):
    _rule = "AdaDelta"


class AdamSolver(SGDSolver):
    _rule = "Adam"


_CLASSES: list[type[Solver]] = [SGDSolver, *SGDSolver.__subclasses__()]
_SOLVERS = {solver._rule: solver for solver in _CLASSES}


def get_solver(solver_file: StrPath) -> Solver:
    """The solver of the type that the file names."""
    settings = SolverSettings(solver_file)
    return _SOLVERS.get(settings.type, Solver)(settings)
