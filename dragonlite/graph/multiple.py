"""Operators with several results. Their node is a bundle, from which `Item` takes a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dragonlite.core.dtypes import FLOAT32
from dragonlite.graph.op import Op, Spec

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class Bundle(Spec):
    """The spec of a node with several results: `items` has the spec of each."""

    items: Sequence[Spec]


class MultipleResults(Op):
    """An operator whose `reference` gives a tuple, and whose `grad` is given `ItemGradients`."""

    if TYPE_CHECKING:

        @property
        def results(self) -> Callable[..., Sequence[Spec]]:
            """The shape rule, `results(*inputs)`: the shape and dtype of each result."""

    def infer(self, *inputs: Tensor) -> Spec:
        return Bundle((), FLOAT32, self.results(*inputs))  # a float, so that gradients pass


class ItemGradients(dict[int, "Tensor"]):
    """The gradients of an operator's results, by their index. Results with none are left out."""

    def __add__(self, other: ItemGradients) -> ItemGradients:
        sums = {i: self[i] + gradient if i in self else gradient for i, gradient in other.items()}
        return ItemGradients(self | sums)


@dataclass(frozen=True)
class Item(Op, saved_as="item"):
    """Takes one result of a `MultipleResults` operator."""

    index: int

    def infer(self, bundle: Tensor) -> Spec:
        assert isinstance(bundle.spec, Bundle)
        if not 0 <= self.index < len(bundle.spec.items):
            raise self.invalid(f"there is no result {self.index}")
        return bundle.spec.items[self.index]

    def reference(self, bundle: Any) -> Any:
        return bundle[self.index]

    def grad(self, dy: Tensor, y: Tensor, bundle: Tensor) -> Any:
        return [ItemGradients({self.index: dy})]
