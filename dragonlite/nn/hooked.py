"""How hooks fire: on arrays, from host operators around a model's graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import FLOAT32, is_float
from dragonlite.core.memory import Array
from dragonlite.errors import ShapeError
from dragonlite.graph.deferred import call_for_several, tensors_in, with_tensors
from dragonlite.graph.gradient import backpropagate
from dragonlite.graph.host import HostOp
from dragonlite.graph.multiple import Item, ItemGradients, MultipleResults
from dragonlite.graph.op import Gradients, Spec
from dragonlite.graph.primitives.arithmetic import zeros_like
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.ops.array import full

MOMENTS = ("forward_pre", "forward", "backward")


@dataclass(frozen=True, eq=False)
class Attachment:
    """One hook on one model. `call` takes the arrays alone."""

    moment: str
    call: Callable[..., Any]
    name: str


Hooks = Sequence[Attachment]


def fire(hooks: Hooks, moment: str, bottoms: Sequence[Array], tops: Sequence[Array]) -> list[Array]:
    """Run the hooks of this moment. Returns what they may replace: the tops after `forward`,
    and otherwise the bottoms, or their diffs."""
    replaceable = list(tops if moment == "forward" else bottoms)
    for hook in hooks:
        if hook.moment == moment:
            shown = tuple(replaceable)
            arguments = {
                "forward_pre": (shown,),
                "forward": (tuple(bottoms), shown),
                "backward": (shown, tuple(tops)),
            }
            if (returned := hook.call(*arguments[moment])) is not None:
                replaceable = _replacements(hook, returned, replaceable)
    return replaceable


def _replacements(hook: Attachment, returned: Any, old: Sequence[Array]) -> list[Array]:
    values = list(returned) if isinstance(returned, list | tuple) else [returned]
    shapes = [[np.shape(x) for x in arrays] for arrays in (values, old)]
    if shapes[0] != shapes[1]:
        raise ShapeError(
            f"hook {hook.name} returned arrays of shapes {shapes[0]} in place of {shapes[1]}",
            fix="return None, or one array of the same shape for each",
        )
    what = f"what hook {hook.name} returned"
    return [as_array(new, x.dtype, what).copy() for new, x in zip(values, old, strict=True)]


@dataclass(frozen=True, eq=False)
class _Firing(HostOp, MultipleResults):
    """A host operator that runs the hooks of one moment.

    Its inputs are the bottoms, the tops and then any others. It returns them all, with whatever the
    hooks replaced.
    """

    hooks: Hooks
    moment: str
    bottoms: int
    tops: int

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def name(self) -> str:
        """What errors call this operator."""
        return "hook " + ", ".join(hook.name for hook in self.hooks)

    def results(self, *inputs: Tensor) -> list[Spec]:
        return [Spec(x.shape, x.dtype) for x in inputs]

    def on(self, *inputs: Tensor) -> list[Tensor]:
        bundle = Tensor.apply(self, *inputs)
        return [Item(index)(bundle) for index in range(len(inputs))]

    def reference(self, *arrays: Array) -> Any:
        passed, end = list(arrays), self.bottoms + self.tops
        new = fire(self.hooks, self.moment, passed[: self.bottoms], passed[self.bottoms : end])
        start = self.bottoms if self.moment == "forward" else 0
        passed[start : start + len(new)] = new
        return passed

    def grad(self, dy: ItemGradients, y: Tensor, *inputs: Tensor) -> Gradients:
        if self.moment != "forward" or not any(x.moment == "backward" for x in self.hooks):
            return [dy.get(index) for index in range(len(inputs))]
        # All of the call's gradients go through the hooks, so that they fire if any is needed.
        end = self.bottoms + self.tops
        bottoms, tops, others = inputs[: self.bottoms], inputs[self.bottoms : end], inputs[end:]
        top_diffs = [_or_zeros(dy.get(self.bottoms + i), top) for i, top in enumerate(tops)]
        seeds: dict[Tensor, Tensor] = {}
        for top, diff in zip(tops, top_diffs, strict=True):
            seeds[top] = seeds[top] + diff if top in seeds else diff
        wrt = [*bottoms, *others]
        found = backpropagate(seeds, wrt, wrt)
        diffs = [_or_zeros(diff, x) for diff, x in zip(found, wrt, strict=True)]
        firing = _Firing(self.hooks, "backward", self.bottoms, self.tops)
        fired = firing.on(*diffs[: self.bottoms], *top_diffs, *diffs[self.bottoms :])
        reached = [*found[: self.bottoms], *[None] * self.tops, *found[self.bottoms :]]
        return [None if diff is None else x for diff, x in zip(reached, fired, strict=True)]


def _or_zeros(diff: Tensor | None, x: Tensor) -> Tensor:
    return zeros_like(x) if diff is None else diff


def _entered(hooks: Hooks, bottoms: list[Tensor], token: Tensor) -> list[Tensor]:
    """The bottoms and the token after the "forward_pre" hooks."""
    return _Firing(hooks, "forward_pre", len(bottoms), 0).on(*bottoms, token)


def _left(hooks: Hooks, bottoms: list[Tensor], token: Tensor, tops: list[Tensor]) -> list[Tensor]:
    """The tops after the "forward" hooks. Their gradient fires the "backward" hooks."""
    others = [token]
    if any(hook.moment == "backward" for hook in hooks):
        others += _side_inputs(bottoms, tops)
    fired = _Firing(hooks, "forward", len(bottoms), len(tops)).on(*bottoms, *tops, *others)
    return fired[len(bottoms) : len(bottoms) + len(tops)]


def _side_inputs(bottoms: list[Tensor], tops: list[Tensor]) -> list[Tensor]:
    """What the call reads besides its bottoms, such as weights."""
    inside = set(bottoms)
    read = list(tops)
    for node in ancestors(tops, set(bottoms)):
        if node not in inside and not inside.isdisjoint(node.inputs):
            inside.add(node)
            read += node.inputs
    return [x for x in dict.fromkeys(read) if x not in inside and is_float(x.dtype)]


def built_with_hooks(
    hooks: Hooks, build: Callable[..., Any], inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """`build(*inputs, **options)`, between the operators that fire `hooks`."""
    bottoms = tensors_in((inputs, options))
    # The token keeps the first hooks alive, even if the call reads none of its inputs.
    *bottoms, token = call_for_several(
        len(bottoms) + 1, _entered, hooks, bottoms, full(0, (), FLOAT32)
    )
    inputs, options = with_tensors((inputs, options), bottoms)
    outputs = build(*inputs, **options)
    tops = tensors_in(outputs)
    return with_tensors(outputs, call_for_several(len(tops), _left, hooks, bottoms, token, tops))
