"""`while_loop`: a compiled body, repeated for as long as a condition holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dragonlite.base.lazy import cached_property
from dragonlite.base.recent import Recent
from dragonlite.core.dtypes import BOOL
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, symbol
from dragonlite.errors import GraphError
from dragonlite.graph.calls import modal
from dragonlite.graph.checks import require_tensor, with_requirements
from dragonlite.graph.deferred import call_for_several, tensors_in, with_tensors
from dragonlite.graph.gradient import backpropagate
from dragonlite.graph.host import HostOp
from dragonlite.graph.multiple import Item, ItemGradients, MultipleResults
from dragonlite.graph.op import Gradients, Spec
from dragonlite.graph.primitives.elementwise import Identity
from dragonlite.graph.scopes import Device, current_device, device_scope
from dragonlite.graph.state import carried_updates
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.tracing import TracedFunction, as_tensors, require_alike
from dragonlite.ops.arithmetic import where
from dragonlite.ops.control import as_condition, fitted, only_if, scanned
from dragonlite.runtime.function import Function, function

#: Builds a loop's condition or its next states, from the states and the other tensors it reads.
Stage: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]


_KEPT_SHAPES = 8


@dataclass(frozen=True, eq=False)
class Repeat(HostOp, MultipleResults):
    """A `while_loop` with no `max_steps`, whose condition the host reads between steps.

    Its inputs are the first states, and all else that the condition and the body read. Its results
    are the last states, and then a vector with an element for each step that was taken.
    """

    condition: Stage
    body: Stage
    #: How many of the inputs are states.
    count: int
    device: Device | None

    name = "a while_loop with no max_steps"
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def results(self, *inputs: Tensor) -> list[Spec]:
        states = [Spec(x.shape, x.dtype) for x in inputs[: self.count]]
        return [*states, Spec((symbol("the count of steps"),), BOOL)]

    @cached_property
    def _compiled(self) -> Recent[object, tuple[list[Tensor], Function, Function]]:
        return Recent(_KEPT_SHAPES)

    def _compile(self, arrays: Sequence[Array]) -> tuple[list[Tensor], Function, Function]:
        leaves = [Tensor.of(x) for x in arrays]
        states, others = leaves[: self.count], leaves[self.count :]
        following = list(map(with_requirements(fitted), self.body(states, others), states))
        with device_scope(*self.device or Device.default()):
            test = function([], self.condition(states, others)[0])
            step = function(
                [],
                self.condition(following, others)[0],
                updates=zip(states, following, strict=True),
            )
        return leaves, test, step

    def reference(self, *arrays: Array) -> Any:
        leaves, test, step = self._compiled.find(
            tuple(x.shape for x in arrays), self._compile, arrays
        )
        for x, array in zip(leaves, arrays, strict=True):
            x.set_value(array)
        goes_on, steps = test(), 0
        while goes_on:
            goes_on, steps = step(), steps + 1
        return *(x.get_value() for x in leaves[: self.count]), np.ones(steps, bool)

    def grad(self, dy: ItemGradients, y: Tensor, *inputs: Tensor) -> Gradients:
        """The gradient of a scan with as many steps as the loop took."""
        own = list(map(Identity(), inputs))  # one tensor may be several of the inputs
        ticks, others = Item(self.count)(y), own[self.count :]
        ends = scanned(
            lambda states, _: self.body(states, others),
            own[: self.count],
            [ticks],
            others,
            ticks.shape[0],
        )
        if carried_updates(ends, set(own)):
            message = "a while_loop that draws random numbers or updates variables has no gradient"
            raise GraphError(message, origin=y.origin, fix="give it max_steps")
        return backpropagate({ends[index]: gradient for index, gradient in dy.items()}, own, own)


def looped(
    condition: Stage, body: Stage, states: list[Tensor], others: list[Tensor], max_steps: Dim | None
) -> list[Tensor]:
    """A loop's last states: by a scan of `max_steps` steps, or by a `Repeat` if that is None."""
    if max_steps is None:
        node = Repeat(condition, body, len(states), current_device())(*states, *others)
        return [Item(index)(node) for index in range(len(states))]

    def step(now: list[Tensor], _: list[Tensor]) -> list[Tensor]:
        (goes_on,) = condition(now, others)
        following = list(map(with_requirements(fitted), body(now, others), now))
        following = only_if(goes_on, following, [*now, *others])
        return [where(goes_on, new, old) for new, old in zip(following, now, strict=True)]

    return scanned(step, states, [], others, max_steps)


@modal
def while_loop(
    condition: Callable[[Any], Tensor],
    body: Callable[[Any], Any],
    initial: Any,
    max_steps: Dim | None = None,
) -> Any:
    """The state after `state = body(state)` for as long as `condition(state)` holds.

    A state is a tensor, or several in lists, tuples and dicts. With `max_steps` the loop is part
    of one compiled program, and always costs that many steps. Without, it stops when it is done,
    and the host looks at the condition after each step.
    """
    initial = as_tensors(initial)
    test, step = TracedFunction(condition, initial), TracedFunction(body, initial)
    require_tensor(test.results, "a loop's condition")
    require_alike(initial, step.results, "the first state and the next")
    cut, states = len(test.captured), tensors_in(initial)

    def holds(states: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
        return [with_requirements(as_condition)(test(states, others[:cut])[0])]

    found = call_for_several(
        len(states),
        looped,
        holds,
        lambda now, others: step(now, others[cut:]),
        states,
        test.captured + step.captured,
        max_steps,
    )
    return with_tensors(initial, found)
