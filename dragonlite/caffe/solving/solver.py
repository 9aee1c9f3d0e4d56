"""The training loop, in Caffe's order."""

from __future__ import annotations

import copy
import numbers
import operator
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from dragonlite.base.attributes import read_only
from dragonlite.base.files import StrPath
from dragonlite.caffe.engine.engine import Engine
from dragonlite.caffe.engine.mode import current_backend
from dragonlite.caffe.engine.net import Net, engine_of, net_from
from dragonlite.caffe.engine.parallel import NCCL
from dragonlite.caffe.formats.stated_fork import fork_scope
from dragonlite.caffe.formats.weights import Plateau, SolverState
from dragonlite.caffe.solving import non_finite, snapshots, testing
from dragonlite.caffe.solving.best import Best
from dragonlite.caffe.solving.continuity import Continuity
from dragonlite.caffe.solving.display import Display
from dragonlite.caffe.solving.iteration import Iteration, SolverParts, Update, is_due
from dragonlite.caffe.solving.progress import Progress, Silence
from dragonlite.caffe.solving.rates import LearningRates
from dragonlite.caffe.solving.rules import follow_settings, updater_for
from dragonlite.caffe.solving.settings import SolverSettings
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.errors import ArgumentError, Error, FileError, NetError, caution, warn
from dragonlite.graph.seeds import set_random_seed
from dragonlite.proto import Message, caffe_pb2
from dragonlite.runtime.mpi import world
from dragonlite.runtime.ranks import ALONE, Ranks
from dragonlite.runtime.step import LEAST_REPEATS, Step, Work

# Rising in strength. "suspend" stops with a snapshot, whatever snapshot_after_train says.
REQUESTS = (None, "snapshot", "stop", "suspend")
_STOPS = ("stop", "suspend")
# A vote among ranks makes the host wait for a GPU that is running ahead.
_STEPS_BETWEEN_VOTES = 32


class _Reached:
    """The weights that a net's backward pass gives a gradient, as its settings stand."""

    def __init__(self, engine: Engine):
        self._reached, self._parameters = engine.reached, {x.tensor: x for x in engine.parameters}

    def __contains__(self, weight: Any) -> bool:
        return self._parameters.get(weight) in self._reached


class Solver:
    """Trains `net`, and tests `test_nets`, as a solver prototxt says.

    With `parallel`, it does so together with the other processes that mpiexec started.
    `fork` is as for `Net`.
    """

    #: A subclass's rule, which overrides the prototxt's `type`.
    _rule: str | None = None

    net: Net = read_only("call solver.net.copy_from(file), or solver.net.share_with(other)")
    test_nets: list[Net] = read_only("name the test nets in the solver's prototxt")
    param: Message = read_only("change its fields, as in solver.param.base_lr = 0.01")

    def __init__(
        self,
        solver_file: StrPath | SolverSettings,
        *,
        parallel: bool = False,
        fork: str | None = None,
    ):
        ranks = world() if parallel else ALONE
        self._settings = settings = (
            solver_file if isinstance(solver_file, SolverSettings) else SolverSettings(solver_file)
        )
        self.param = p = settings.proto
        #: Set by a signal handler or a callback: "snapshot", "stop" or "suspend", after this
        #: iteration.
        self.request: str | None = None
        self._rates = LearningRates(settings)
        self._updater = updater_for(settings, self._rule or settings.type)
        if p.snapshot and not ranks.rank:
            snapshots.check_writable(settings)
        if p.random_seed >= 0:
            set_random_seed(p.random_seed)
        with fork_scope(fork):
            self.net = net_from(settings.train_net())
            self.test_nets = [net_from(net) for net in settings.test_nets()]
        for net in (self.net, *self.test_nets):
            net._skips_misfits = p.ignore_shape_mismatch
            for path in (path.strip() for paths in p.weights for path in paths.split(",")):
                if not ranks.rank or os.path.exists(path):  # all take rank 0's before a step
                    net.copy_from(path)

        for net in self.test_nets:
            engine_of(net).observers.debug_info = p.debug_info
            with suppress(NetError):  # as in Caffe, a misfit fails only the first test
                net.share_with(self.net)
        self._updater.always_counted = _Reached(engine_of(self.net))
        for x in engine_of(self.net).parameters:
            if x.differentiable:
                self._updater.append((x.tensor, x.gradient), x.lr_mult, x.decay_mult)
        if p.sparse_mode:
            filters = (x for x in engine_of(self.net).layers if x.type == "Convolution")
            self._updater._keeps_zeros = {layer.parameters[0].tensor for layer in filters}
        self._stepper = Step(self._updater, leave_steps=True)
        self._turn = engine_of(self.net).turn
        self._display = Display(p, self.net)
        self._parts = SolverParts(
            engine_of(self.net), settings, self._updater, self._rates, self._display, []
        )
        self._continuity = Continuity(self.net, self.test_nets)
        self._keep_last: int | None = None
        self._best: Best | None = None
        #: The last iteration whose snapshot could not be written.
        self._unsaved: int | None = None
        #: The last iteration that a snapshot holds, or at which `solve` began.
        self._saved = 0
        self._join(ranks)
        settings.note_taken()

    def __setattr__(self, name: str, value: object) -> None:
        fields = caffe_pb2.SolverParameter.DESCRIPTOR.fields_by_name
        if name in fields and name != "net" and type(self) in _CLASSES:
            warn(
                f"solver.{name} is no setting, so that changes nothing", f"set solver.param.{name}"
            )
        super().__setattr__(name, value)

    @property
    def progress(self) -> Progress:
        """What is told of the iterations and the tests."""
        return self._display.progress

    @progress.setter
    def progress(self, progress: Progress) -> None:
        self._display.progress = progress

    @property
    def iter(self) -> int:
        """How many updates have been made."""
        return self._updater.iteration

    @iter.setter
    def iter(self, count: int) -> None:
        self._updater.iteration = count

    @property
    def ranks(self) -> Ranks:
        """Has `rank`, this process's number, and `size`."""
        return self._updater.ranks

    @property
    def lr(self) -> float:
        """The learning rate at this iteration."""
        return copy.copy(self._rates).rate(self.iter)  # asking must not count as a drop

    def keep(
        self, last: int | None = None, best: str | None = None, patience: int | None = None
    ) -> None:
        """Delete all but the `last` snapshots, and keep one for the `best` value of a test output.

        `best` is the output's name, perhaps after "min:" or "max:". With `patience`, training
        stops once that many tests in a row have not bettered it.
        """
        for name, count in (("the number of snapshots to keep", last), ("patience", patience)):
            if count is not None and (not isinstance(count, numbers.Integral) or count < 1):
                raise ArgumentError(f"{name} is {count!r}", fix="make it 1 or more")
        if patience and not best:
            raise ArgumentError("patience has no output to follow", fix="name one to keep the best")
        self._best = Best(best, patience, self.test_nets) if best else None
        self._keep_last = last
        if best and not self.ranks.rank:
            snapshots.check_writable(self._settings)

    def step(self, iters: int) -> None:
        self._step(iters, tolerant=False)

    def _step(self, iters: int, tolerant: bool) -> None:
        """If `tolerant`, a snapshot that cannot be written is only warned of."""
        p = self.param
        self._rates.check()
        self._synchronize()
        self._display.start(self.iter, self._continuity.take_losses())
        try:
            remaining = operator.index(iters)
            while remaining > 0:
                if self._test_is_due() and (self.iter > 0 or p.test_initialization):
                    self._stepper.settle()
                    self._test_all(tolerant)
                if self._agreed_request() in _STOPS:
                    break
                remaining -= self._turn.run(self._iterate, remaining)
                if p.sparse_mode and is_due(p.sparsity_step_iter, self.iter - 1):
                    self._prune()
                asked = self._agreed_request() == "snapshot"
                if asked and self.request == "snapshot":
                    self.request = None
                if asked or self._due(p.snapshot):
                    self._stepper.settle()
                    self._save_together(tolerant)
        finally:
            self._stepper.settle()

    def _iterate(self, most: int) -> int:
        """Take one iteration, or several where nothing falls due among them. Says how many."""
        p, backend, following = self.param, current_backend(), self.iter + 1
        # The last is left to Python, which sees to the blobs that a user holds or will look at.
        events = (p.test_offset, p.test_interval), (0, p.display)
        quiet = [most - 2, *((first - following) % x for first, x in events if x > 0)]
        quiet += [-following % p.snapshot - 1] if p.snapshot > 0 else []
        # The rate's drops are counted by the iterations that Python takes.
        quiet += [self._rates.until_a_drop(self.iter) - 1]
        if min(quiet) < LEAST_REPEATS or not backend.repeats or self.ranks.size > 1:
            self._take(Iteration)
            return 1
        self._follow_settings()
        repeated = self._stepper.run_and_repeat(
            backend, Iteration(self._parts), min(quiet), self._numbers_ahead
        )
        if repeated is None or not repeated.steps:
            return 1
        last = range(repeated.steps)[-p.average_loss :]
        self._display.losses.extend(map(repeated.loss, last))
        return 1 + repeated.steps

    def _numbers_ahead(self, count: int) -> tuple[Storage, Array]:
        return self._updater._numbers_ahead(self._rates.ahead(self.iter, count))

    def _follow_settings(self) -> None:
        if self._settings.has_changed():
            follow_settings(self._updater, self._settings, self._rule or self._settings.type)
            self._settings.note_taken()

    def _take(self, work: Callable[[SolverParts], Work]) -> None:
        self._follow_settings()
        self._stepper.run(current_backend(), work(self._parts))

    def solve(self, resume_file: StrPath | None = None) -> None:
        """Train up to `max_iter`, then snapshot and test. An error first saves what was done."""
        p = self.param
        self._rates.check()
        if p.snapshot_after_train and not self.ranks.rank:
            snapshots.check_writable(self._settings)
        self.progress.note(f"Solving {engine_of(self.net).name}")
        self.progress.note(f"Learning Rate Policy: {p.lr_policy}")
        if resume_file is not None:
            self.progress.note(f"Restoring previous solver status from {resume_file}")
            self.restore(resume_file)
        self._synchronize()
        self._saved = self.iter
        try:
            self._step(p.max_iter - self.iter, tolerant=True)
        except Exception:
            self._rescue()
            raise
        request = self._agreed_request()
        if self._due(p.snapshot):  # it has been written, unless the disk was full
            wanted = any(self.ranks.gather(b"?" * (self._unsaved == self.iter)))
        else:
            wanted = p.snapshot_after_train or request == "suspend"
        if wanted:
            self._save_together(tolerant=False)
        if request in _STOPS:
            self.request = None
            self.progress.note("Optimization stopped early.")
            return
        if self._due(p.display):
            loss = testing.forward(self.net)
            smoothed = self._display.smoothed_loss(loss)
            self.progress.note(f"Iteration {self.iter}, loss = {smoothed:g}")
            self._display.losses.append(loss)
        if self._test_is_due():
            self._test_all(tolerant=False)
        self.progress.note("Optimization Done.")

    def _rescue(self) -> None:
        """Snapshot the last whole iteration. Older ones all stay, since this may have diverged."""
        p = self.param
        if self.iter == self._saved or not (p.snapshot_after_train or p.snapshot):
            return
        try:
            self._save(self._run_state(together=False), prune=False)
        except Error as error:
            warn(f"the last iterations could not be saved: {error.message}", error.fix or "")

    def apply_update(self) -> None:
        """Update the weights from their diffs, which then hold the step that was taken."""
        self._turn.run(self._take, Update)

    def add_callback(
        self,
        on_start: Callable[[], Any] | NCCL,
        on_gradients_ready: Callable[[], Any] | None = None,
    ) -> None:
        """An `NCCL` alone is taken too, as in pycaffe. It has already joined its solver."""
        if not isinstance(on_start, NCCL):
            self._parts.callbacks.append((on_start, on_gradients_ready or (lambda: None)))

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    def snapshot(self) -> None:
        """Only rank 0 writes, and the others need not call this."""
        with self._turn.lock:  # another thread may be in the middle of a step
            self._save(self._run_state(together=False))

    def restore(self, state_file: StrPath) -> None:
        self._load(snapshots.read(state_file))

    def resume(self) -> str | None:
        """Restore the newest whole snapshot and return its solverstate's path, if there is one."""
        found = None if self.ranks.rank else snapshots.newest(self._settings)
        if found:
            self._load(found)
        path = os.fsdecode(self.ranks.gather(os.fsencode(found.path if found else ""))[0])
        if path:
            self._synchronize(again=True)
        return path or None

    def _load(self, snapshot: snapshots.Snapshot) -> None:
        snapshots.load(snapshot, self.net, self._history())
        self.iter = snapshot.state.iteration
        self._rates.current_step = snapshot.state.current_step
        self._rates.plateau = snapshot.state.plateau
        self._continuity.restore(snapshot.run)

    def _run_state(self, together: bool) -> Message:
        return self._continuity.run_state(self.iter, self._display.losses, together)

    def _save(self, run: Message, best: bool = False, prune: bool = True) -> None:
        if self.ranks.rank:
            return
        non_finite.require_finite_weights(engine_of(self.net), self.iter)
        snapshots.check_writable(self._settings)
        history = [storage.read() for storage in self._history()]
        state = SolverState(
            self.iter, "", history, self._rates.current_step, b"", self._rates.plateau
        )
        label = "best" if best else f"iter_{self.iter}"
        snapshots.save(self._settings, label, self.net, state, run, self.progress.note)
        self._saved = self._saved if best else self.iter
        if self._keep_last and prune and not best:
            snapshots.prune(self._settings, self.iter, self._keep_last)

    def _save_together(self, tolerant: bool, best: bool = False) -> None:
        try:
            self._save(self._run_state(together=True), best)
        except (FileError, NetError) as error:
            if not tolerant:
                raise
            self._unsaved = self._unsaved if best else self.iter
            caution(f"training goes on without a snapshot: {error}")

    def _join(self, ranks: Ranks) -> None:
        self._updater.ranks = self._continuity.ranks = self._display.ranks = ranks
        self._synchronized = ranks.size == 1
        if ranks.rank:
            self.progress = Silence()

    def _synchronize(self, again: bool = False) -> None:
        """Before the first step, every rank takes what rank 0 has built, loaded or restored."""
        if self.ranks.size > 1 and (again or not self._synchronized):
            self._synchronized = True
            counts = Storage.of(
                np.array([self.iter, self._rates.current_step, *self._rates.plateau])
            )
            nets = [self.net, *self.test_nets]
            weights = [x.blob.data_storage for net in nets for x in engine_of(net).parameters]
            self.ranks.broadcast([counts, *dict.fromkeys(weights), *self._history()])
            iteration, drops, lowest, since = counts.read().tolist()
            self.iter, self._rates.current_step = int(iteration), int(drops)
            self._rates.plateau = Plateau(lowest, int(since))
            self._continuity.share_out()

    def _agreed_request(self) -> str | None:
        """The strongest `request` of any rank, so that all act on a signal at one iteration."""
        if self.ranks.size == 1:
            return self.request
        if self._stepper.is_running_ahead and self.iter % _STEPS_BETWEEN_VOTES:
            return None
        votes = np.array([self.request == request for request in REQUESTS], np.int64)
        self.ranks.add_up(votes)
        agreed = REQUESTS[max(np.flatnonzero(votes), default=0)]
        if agreed in _STOPS:
            self.request = agreed
        return agreed

    def _history(self) -> list[Storage]:
        """The history in a file's order: every parameter's first array, then every second."""
        arrays = [self._updater.history(x.tensor) for x in engine_of(self.net).parameters]
        return [storage for slot in zip(*arrays, strict=True) for storage in slot]

    def _due(self, interval: int) -> bool:
        return is_due(interval, self.iter)

    def _test_is_due(self) -> bool:
        return is_due(self.param.test_interval, self.iter - self.param.test_offset)

    def _prune(self) -> None:
        from dragonlite.caffe.forks.ti.sparsity import prune

        self._stepper.settle()
        self._turn.run(prune, engine_of(self.net).layers, self.param, self.iter - 1)

    def _test_all(self, tolerant: bool) -> None:
        if not self.test_nets:
            return
        self._continuity.before_tests(self.iter, self._display.losses)
        # Each rank has kept running statistics of its own. Rank 0's are those of a snapshot.
        parameters = engine_of(self.net).parameters
        self.ranks.broadcast([x.blob.data_storage for x in parameters if not x.differentiable])
        for index, (net, count) in enumerate(
            zip(self.test_nets, self.param.test_iter, strict=True)
        ):
            self.progress.testing(self.iter, index)
            net.share_with(self.net)
            tally = testing.Tally(net, self.param.ap_version, self.param.eval_type == "detection")
            scores = testing.run_test(tally, net, count, self.ranks, lambda: self.request in _STOPS)
            if scores is None:
                self.progress.note("Test interrupted.")
                return
            if self.param.test_compute_loss:
                self.progress.note(f"Test loss: {scores.loss:g}")
            for classes in scores.precisions.values() if self.param.show_per_class_result else ():
                for label, precision in classes.items():
                    self.progress.note(f"class{label}: {precision:g}")
            self.progress.tested(self.iter, index, scores.outputs)
            if self._best and self._best.net == index:
                self._judge(self._best, scores, tolerant)

    def _judge(self, best: Best, scores: testing.Scores, tolerant: bool) -> None:
        record = best.after(self._continuity.best, self.iter, scores.outputs)
        self._continuity.best = record
        if not record.tests_since:
            self._save_together(tolerant, best=True)
        self.progress.note(best.describe(record))
        if best.is_over(record) and self.request not in _STOPS and self.iter != self.param.max_iter:
            self.progress.note(f"Stopping, since {record.tests_since} tests have not bettered it")
            self.request = "stop"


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


def parts_of(solver: Solver) -> SolverParts:
    """A solver's parts.

    They are no attribute, since scripts add attributes of their own.
    """
    return solver._parts


def get_solver(solver_file: StrPath, *, parallel: bool = False, fork: str | None = None) -> Solver:
    """The solver of the type that the file names."""
    settings = SolverSettings(solver_file)
    return _SOLVERS.get(settings.type, Solver)(settings, parallel=parallel, fork=fork)
