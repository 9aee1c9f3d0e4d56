"""Built-in layers that run on the host, because the sizes of their tops depend on values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from dragonlite.caffe.engine.layer import HostLayer
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, constant_shape, symbol
from dragonlite.errors import blaming
from dragonlite.graph.host import HostOp
from dragonlite.graph.multiple import Item, ItemGradients, MultipleResults
from dragonlite.graph.op import Gradients, Spec
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full


class LayerOp(HostOp, MultipleResults):
    """The host operator of a layer. Its inputs are the bottoms, and its first results the tops."""

    #: Whether `net.reshape()` sizes the tops from the bottoms' values, as a forward pass does.
    sized_by_reshape: ClassVar[bool] = False

    if TYPE_CHECKING:

        @property
        def initial_shapes(self) -> Callable[..., Sequence[tuple[int, ...]]]:
            """Gives the tops' first shapes from the bottoms', and raises if those do not fit."""

    def grad(self, dy: ItemGradients, y: Tensor, *inputs: Tensor) -> Gradients:
        return [full(0, x.shape, x.dtype) for x in inputs]

    def backward(
        self, diffs: Sequence[Array], results: Sequence[Array], shapes: Sequence[tuple[int, ...]]
    ) -> Sequence[Array]:
        """`grad` on arrays: the diffs of the first bottoms, given all the bottoms' `shapes`."""
        return ()


@dataclass(frozen=True, eq=False)
class HostFunction(LayerOp):
    """A host layer that is one function of arrays, and has no gradient."""

    #: Computes the tops from the bottoms' arrays.
    run: Callable[..., Sequence[Array]]
    #: Gives the tops' shapes from the bottoms', with None for a size that depends on values.
    #: It raises if the bottoms do not fit.
    shapes: Callable[..., Sequence[Sequence[Dim | None]]]

    def initial_shapes(self, *shapes: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
        tops = self.shapes(*shapes)
        return [constant_shape(tuple(1 if x is None else x for x in top)) for top in tops]

    def results(self, *inputs: Tensor) -> Sequence[Spec]:
        count, tops = symbol("the count of rows", 1), self.shapes(*(x.shape for x in inputs))
        return [Spec(tuple(count if x is None else x for x in top), FLOAT32) for top in tops]

    def reference(self, *inputs: Array) -> Any:
        self.shapes(*(x.shape for x in inputs))
        with np.errstate(all="ignore"):
            return [np.asarray(top, np.float32) for top in self.run(*inputs)]


class OperatorLayer(HostLayer):
    """A layer that is one call of the `LayerOp` that its type builds."""

    def set_up(self) -> None:
        self._op: LayerOp = self.kind.build(self.context())
        self._results: Sequence[Array] = ()
        for top, shape in zip(self.tops, self._initial_shapes(), strict=False):
            top.reshape(*shape)

    def reshape(self) -> None:
        self._initial_shapes()  # only to check the bottoms
        if self._op.sized_by_reshape:
            for top, values in zip(self.tops, self._run(), strict=False):
                top.reshape(*values.shape)

    def forward(self) -> None:
        for top, values in zip(self.tops, self._run(), strict=False):
            top.data_storage.write(values)

    def backward(self) -> None:
        if self._results and any(self.bottom_needs):
            diffs = [top.diff_storage.read() for top in self.tops]
            found = self._op.backward(diffs, self._results, [x.shape for x in self.bottoms])
            for bottom, needed, diff in zip(self.bottoms, self.bottom_needs, found, strict=False):
                if needed:
                    bottom.diff_storage.write(diff)

    def _scripted(self, *bottoms: Tensor) -> list[Tensor]:
        with origin_scope(self.spec.origin):
            results = self._op(*(x.astype(FLOAT32) for x in bottoms))
            return [Item(index)(results) for index in range(len(self.tops))]

    def _initial_shapes(self) -> Sequence[tuple[int, ...]]:
        with blaming(self.spec.origin):
            return self._op.initial_shapes(*(bottom.shape for bottom in self.bottoms))

    def _run(self) -> Sequence[Array]:
        with blaming(self.spec.origin):
            self._results = list(self._op.reference(*(x.data_storage.read() for x in self.bottoms)))
        return self._results
