"""A user's own operator, written with NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import as_dtype
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, symbol
from dragonlite.errors import ArgumentError, GraphError, ShapeError
from dragonlite.graph.deferred import call_for_several
from dragonlite.graph.host import HostOp
from dragonlite.graph.multiple import Item, ItemGradients, MultipleResults
from dragonlite.graph.op import Gradients, Spec, as_dims
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full

_Declared: TypeAlias = "Sequence[Dim | None]"


@dataclass(frozen=True, eq=False)
class PythonCall(HostOp, MultipleResults):
    """A call of the user's `forward(*arrays)`, whose results have these `specs`.

    `backward(*result gradients, *inputs)` gives a gradient, or None, for each input.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any] | None
    specs: tuple[Spec, ...]
    name: str

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def results(self, *inputs: Tensor) -> Sequence[Spec]:
        return self.specs

    def on(self, *inputs: Tensor) -> list[Tensor]:
        bundle = self(*inputs)
        results = [Item(index)(bundle) for index in range(len(self.specs))]
        for y in results:
            y.description = f"the result of {self.name}"
        return results

    def reference(self, *arrays: Array) -> Any:
        values = _as_list(self.forward(*arrays), len(self.specs), self.name)
        what = f"the result of {self.name}"
        return [as_array(x, spec.dtype, what) for x, spec in zip(values, self.specs, strict=True)]

    def grad(self, dy: ItemGradients, y: Tensor, *inputs: Tensor) -> Gradients:
        if (backward := self.backward) is None:
            raise GraphError(
                f"{self.name} has no gradient",
                origin=y.origin,
                fix="give the operator a backward function, or put stop_gradient after it",
            )
        name, count = f"the gradient of {self.name}", len(self.specs)

        def filled(*arrays: Array) -> tuple[Any, ...]:
            gradients = zip(
                _as_list(backward(*arrays), len(inputs), name), arrays[count:], strict=True
            )
            return tuple(
                np.zeros_like(x) if gradient is None else gradient for gradient, x in gradients
            )

        seeds = [dy[i] if i in dy else full(0, s.shape, s.dtype) for i, s in enumerate(self.specs)]
        specs = tuple(Spec(x.shape, x.dtype) for x in inputs)
        return PythonCall(filled, None, specs, name).on(*seeds, *inputs)


def _as_list(returned: Any, count: int, name: str) -> list[Any]:
    values = list(returned) if isinstance(returned, tuple) or count > 1 else [returned]
    if len(values) != count:
        raise ShapeError(f"{name} gave {len(values)} results, not {count}", fix="return a tuple")
    return values


def python_operator(
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    *,
    shape: _Declared | Callable[..., Any] | None = None,
    dtype: DTypeLike | Sequence[DTypeLike] | None = None,
    outputs: int = 1,
) -> Callable[..., Any]:
    """An operator that calls `forward(*arrays)`, and `backward(*output gradients, *arrays)`.

    Its result has the first input's shape and dtype, unless these say otherwise. `shape` may be a
    function of the inputs' shapes, and None in it is a size that depends on values. With several
    `outputs`, both are lists, and the operator gives a list.
    """
    name = f"Python operator {getattr(forward, '__name__', type(forward).__name__)}"

    def for_each_output(setting: Any, default: Any) -> list[Any]:
        settings = (
            [default] * outputs if setting is None else [setting] if outputs == 1 else setting
        )
        if not isinstance(settings, list | tuple) or len(settings) != outputs:
            raise ArgumentError(f"{name} needs a shape and a dtype for each of {outputs} outputs")
        return list(settings)

    def build(*inputs: Tensor) -> list[Tensor]:
        if not inputs or not all(isinstance(x, Tensor) for x in inputs):
            raise ArgumentError(f"{name} takes one tensor or more")
        declared = shape(*(x.shape for x in inputs)) if callable(shape) else shape
        shapes = [
            as_dims([symbol("size") if dim is None else dim for dim in dims], "a shape")
            for dims in for_each_output(declared, inputs[0].shape)
        ]
        dtypes = map(as_dtype, for_each_output(dtype, inputs[0].dtype))
        return PythonCall(forward, backward, tuple(map(Spec, shapes, dtypes)), name).on(*inputs)

    def operator(*inputs: Tensor) -> Any:
        results = call_for_several(outputs, build, *inputs)
        return results[0] if outputs == 1 else results

    return operator
