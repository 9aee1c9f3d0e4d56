"""`function`: a graph as a Python callable, NumPy in and NumPy out."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.backends.base import Backend
from dragonlite.errors import DTypeError, GraphError, NonFiniteError, ShapeError, blaming
from dragonlite.graph.scopes import Device, current_device, current_origin
from dragonlite.graph.storage import Storage
from dragonlite.graph.tensor import Tensor, as_array
from dragonlite.graph.walk import ancestors, leaves, specialize
from dragonlite.runtime.devices import backend_for
from dragonlite.runtime.executable import Executable
from dragonlite.runtime.signature import Pattern, Signatures, symbolic_shape
from dragonlite.runtime.update import UpdatePlan, UpdateRule


@dataclass
class _Specialized:
    """The graph for inputs of given ranks."""

    main: Executable
    #: Computes the named gradients that no updater needs, if one is asked for.
    on_demand: Executable | None


class Function:
    """Compiles on its first call. Later calls may have other batch and image sizes."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Tensor | Sequence[Tensor] | None,
        updater: UpdateRule | None,
    ):
        self._single = isinstance(outputs, Tensor)
        self._returns = outputs is not None
        self._declared = list(inputs)
        self._outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs or ())
        if not all(isinstance(x, Tensor) for x in self._declared + self._outputs):
            raise DTypeError(
                "a function's inputs and outputs must be tensors", origin=current_origin()
            )
        if len(set(self._declared)) < len(self._declared):
            raise GraphError("a tensor is listed twice among the inputs", origin=current_origin())
        self._updater = updater
        scoped = (x.device for x in self._outputs + self._declared if x.device)
        self.device = current_device() or next(scoped, None) or Device.default()
        self._pair_count: int | None = None
        self._turn = threading.Lock()  # calls share the storages of arguments and results

    @property
    def backend(self) -> Backend:
        return backend_for(self.device)

    def _prepare(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """References resolve now, and not sooner: their tensors may be declared late."""
        self._inputs = [x.resolved() for x in self._declared]
        given = set(self._inputs)
        self._weights = [weight.resolved() for weight, _ in pairs]
        self._applied = [gradient.resolved() for _, gradient in pairs]
        upstream = [x.resolved() for x in ancestors(self._applied, given) if x not in given]
        self._costs = list(dict.fromkeys(x.gradient_of[0] for x in upstream if x.gradient_of))
        self._fetched = self._outputs + [y for y in self._costs if y not in self._outputs]
        hidden = {x.resolved() for x in ancestors(x for y in self._inputs for x in y.inputs)}
        self._optional = [
            g
            for g in dict.fromkeys(g for y in self._outputs for g in y.resolved().gradients)
            if g not in self._applied
            and g.gradient_of
            and g.gradient_of[1].resolved() not in hidden
        ]
        roots = self._fetched + self._applied + self._optional
        self._held = leaves(roots, given)
        for x in self._held + self._weights:
            if x.storage is None:
                raise GraphError(
                    f"{x.label} has no value",
                    origin=x.origin,
                    fix="give it a filler or a value, or make it an input of the function",
                )
        self._arguments = [
            Storage((), x.dtype if x.spec else x.declared_dtype) for x in self._inputs
        ]
        self._results: list[Storage] = []
        self._signatures = Signatures()
        self._specialized: dict[tuple[Pattern, ...], _Specialized | None] = {}
        self._update: UpdatePlan | None = None
        self._pair_count = len(pairs)

    def __call__(self, *arguments: ArrayLike) -> Any:
        with self._turn:
            values = self._run(arguments)[: len(self._outputs)]
        return values[0] if self._single else values if self._returns else None

    def _run(self, arguments: Sequence[ArrayLike]) -> list[Any]:
        pairs = self._updater.pairs if self._updater else ()
        if len(pairs) != self._pair_count:
            self._prepare(pairs)
        if len(arguments) != len(self._inputs):
            names = ", ".join(x.name or "?" for x in self._inputs)
            raise DTypeError(
                f"the function takes {len(self._inputs)} arguments ({names}), got {len(arguments)}"
            )
        for x, storage, value in zip(self._inputs, self._arguments, arguments, strict=True):
            storage.write(as_array(value, storage.dtype, f"the value for {x.label}"))
        sources = self._arguments + [x.storage for x in self._held if x.storage]

        plan = self._plan_for(tuple(source.shape for source in sources))
        if plan.on_demand:
            self._promise_gradients(plan.on_demand, sources)
        plan.main(self.backend, sources, self._results + _storages(self._applied))
        values = [result.read().copy() for result in self._results]
        if self._updater and pairs:
            self._apply_update(self._updater, values)
        return values

    def _plan_for(self, shapes: tuple[tuple[int, ...], ...]) -> _Specialized:
        tensors = self._inputs + self._held
        free = [shape for x, shape in zip(tensors, shapes, strict=True) if x.spec is None]
        count = sum(x.spec is None for x in self._inputs)
        general = (*self._signatures.patterns(free[:count]), *free[count:])
        try:
            if general not in self._specialized:
                self._specialized[general] = None
                self._specialized[general] = self._specialize(general, shapes)
            if plan := self._specialized[general]:
                plan.main.bind(shapes)
                return plan
        except ShapeError:
            pass
        # Symbols cannot broadcast as 1 does, nor size a filter. With constants, either the graph
        # works or the error has real numbers in it.
        exact: tuple[Pattern, ...] = tuple(free)
        plan = self._specialized[exact] = self._specialized.get(exact) or self._specialize(
            exact, shapes
        )
        return plan

    def _specialize(
        self, patterns: Sequence[Pattern], shapes: Sequence[tuple[int, ...]]
    ) -> _Specialized:
        remaining = iter(patterns)
        known = {}
        for x, shape in zip(self._inputs + self._held, shapes, strict=True):
            known[x] = x
            if x.spec is None:
                known[x] = Tensor.leaf(
                    symbolic_shape(x.name, next(remaining), shape), x.declared_dtype
                )
                known[x].name = x.name
        eager, count = self._fetched + self._applied, len(self._fetched)
        stateful = [x for x in self._held if x.next_value is not None]
        roots = specialize(eager + self._optional, known)
        for declared, root in zip(self._applied + self._optional, roots[count:], strict=True):
            declared.storage = declared.storage or Storage((), root.dtype)
        self._results = [Storage((), y.dtype) for y in roots[:count]]
        used = set(leaves(roots[: len(eager)], set(self._inputs)))
        updates = {x: x.next_value for x in stateful if x in used and x.next_value is not None}
        inputs = list(known.values())
        on_demand = Executable(inputs, roots[len(eager) :]) if self._optional else None
        return _Specialized(Executable(inputs, roots[: len(eager)], updates), on_demand)

    def _promise_gradients(self, executable: Executable, sources: Sequence[Storage]) -> None:
        storages = _storages(self._optional)
        for storage in storages:
            storage.pending = None
        promise = _Promise(
            executable, self.backend, [source.snapshot() for source in sources], storages
        )
        for storage in storages:
            storage.pending = promise

    def _apply_update(self, updater: UpdateRule, values: Sequence[Any]) -> None:
        for y, value in zip(self._fetched, values, strict=True):
            if y in self._costs and not np.isfinite(value).all():
                raise NonFiniteError(
                    f"the cost is {value.sum()}, so the weights were not updated",
                    origin=y.origin,
                    fix="lower the learning rate, and look for NaN in the inputs",
                )
        if self._update is None:
            weights, gradients = _storages(self._weights), _storages(self._applied)
            for x, weight, gradient in zip(self._weights, weights, gradients, strict=True):
                if (weight.shape, weight.dtype) != (gradient.shape, gradient.dtype):
                    raise ShapeError(
                        f"{x.label} is {weight.dtype} {weight.shape}, but its gradient is "
                        f"{gradient.dtype} {gradient.shape}",
                        fix="append each weight with its own gradient",
                    )
            self._update = UpdatePlan(updater, weights, gradients, leave_steps=False)
        self._update(self.backend)


def _storages(tensors: Sequence[Tensor]) -> list[Storage]:
    return [x.storage for x in tensors if x.storage]


@dataclass(eq=False)
class _Promise:
    """Computes gradients as they were at a call, into the storages that still wait for them."""

    executable: Executable
    backend: Backend
    sources: list[Storage]
    results: list[Storage]

    def __call__(self) -> None:
        owed = [r if r.pending is self else Storage((), r.dtype) for r in self.results]
        self.executable(self.backend, self.sources, owed)


def function(
    inputs: Tensor | Sequence[Tensor] | None = None,
    outputs: Tensor | Sequence[Tensor] | None = None,
    *,
    updater: UpdateRule | None = None,
) -> Function:
    """A callable that takes a value for each of `inputs` and returns those of `outputs`.

    Any tensor can be an input. With an `updater`, each call also updates its weights, after
    computing the outputs.
    """
    with blaming(current_origin()):
        return Function([inputs] if isinstance(inputs, Tensor) else inputs or (), outputs, updater)
