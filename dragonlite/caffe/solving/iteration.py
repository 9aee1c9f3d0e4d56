"""A solver's iteration, as the work of a `Step`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dragonlite.caffe.engine.losses import total_loss
from dragonlite.caffe.engine.net import engine_of
from dragonlite.caffe.solving import non_finite
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.errors import Error
from dragonlite.graph.tensor import Tensor
from dragonlite.runtime.executable import Alarm
from dragonlite.runtime.operations import HostCall
from dragonlite.runtime.step import Work

if TYPE_CHECKING:
    from dragonlite.caffe.solving.solver import Solver


class Update(Work):
    """Only the update, from the diffs as they are."""

    def __init__(self, solver: Solver):
        self._solver, self._updater = solver, solver._updater
        self._number, self._rate_drops = solver.iter, solver._schedule.current_step

    def before_update(self, loss: float | None) -> None:
        self._updater.base_lr = self._solver.lr

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        return self._updater.pairs

    def undone(self) -> None:
        self._solver._schedule.current_step = self._rate_drops


class Iteration(Update):
    """`iter_size` passes and the update, with the callbacks and the display in Caffe's order."""

    def __init__(self, solver: Solver):
        super().__init__(solver)
        self._engine = engine = engine_of(solver.net)
        self._displays = solver._due(solver.param.display)
        engine.observers.debug_info = self._displays and solver.param.debug_info
        self.passes, self.state = solver.param.iter_size, engine.state

    def can_run_ahead(self) -> bool:
        looks = self._displays or self._solver._callbacks
        return not looks and self._engine.trains_in_one_program()

    def batch(self) -> list[Storage]:
        return [
            x for layer in self._engine.layers if isinstance(layer, HostCall) for x in layer.outputs
        ]

    def run(self, number: int, alarms: list[Alarm] | None) -> list[Storage]:
        engine, callbacks = self._engine, self._solver._callbacks
        if callbacks and not number:  # they see the diffs cleared, and may add to them
            engine.clear_parameter_diffs()
            for on_start, _ in callbacks:
                on_start()
        engine.forward_backward(bool(number or callbacks), alarms)
        return engine.losses.factors(engine.whole)

    def loss(self, costs: Sequence[Array]) -> float:
        return total_loss(costs)

    def loss_error(self, costs: Sequence[Array]) -> Error:
        origin = self._solver._settings.source.child("base_lr").origin()
        return non_finite.loss_error(self._engine, total_loss(costs), self._number, origin)

    def before_update(self, loss: float | None) -> None:
        super().before_update(loss)
        if loss is not None:
            if self._displays:
                self._solver._display(loss, self._updater.base_lr)
            for _, on_gradients_ready in self._solver._callbacks:
                on_gradients_ready()

    def done(self, loss: float) -> None:
        self._solver._losses.append(loss)
        self._solver.progress.stepped(self._number + 1, loss)
