"""`function`: a graph as a Python callable, NumPy in and NumPy out."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.backends.base import Backend
from dragonlite.errors import (
    BadIndexError,
    DTypeError,
    GraphError,
    NonFiniteError,
    ShapeError,
    blaming,
)
from dragonlite.files import StrPath
from dragonlite.graph.arrays import as_array
from dragonlite.graph.defaults import get_default_workspace
from dragonlite.graph.op import is_tensor
from dragonlite.graph.revisions import revisions
from dragonlite.graph.scopes import Device, current_device, current_mode, current_origin
from dragonlite.graph.storage import Storage
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.workspace import Workspace
from dragonlite.runtime.devices import backend_for
from dragonlite.runtime.executable import Executable
from dragonlite.runtime.function_graph import Definition, Form, FunctionGraph
from dragonlite.runtime.saved.writer import save_form
from dragonlite.runtime.update import UpdatePlan, UpdateRule

Tensors: TypeAlias = Tensor | Sequence[Tensor] | None
Pairs: TypeAlias = Mapping[Tensor, Tensor] | Iterable[tuple[Tensor, Tensor]] | None


class Function:
    """Compiles on its first call. Later calls may have other batch and image sizes."""

    def __init__(
        self,
        definition: Definition,
        updater: UpdateRule | None,
        returns: type | None,
        workspace: Workspace | None = None,
    ):
        self._definition, self._updater, self._returns = definition, updater, returns
        homes = (x.workspace for x in (*definition.outputs, *definition.inputs) if x.workspace)
        self.workspace = workspace or next(homes, None) or get_default_workspace()
        scoped = (x.device for x in (*definition.outputs, *definition.inputs) if x.device)
        self.device = current_device() or next(scoped, None) or Device.default()
        self._resolved: FunctionGraph | None = None
        self._revision = revisions.latest
        self._last_shapes: list[tuple[int, ...]] | None = None
        self._turn = threading.RLock()  # calls share the storages of arguments and results

    @property
    def backend(self) -> Backend:
        return backend_for(self.device)

    @property
    def updater(self) -> Any:
        """The updater that it was given or loaded with, or None."""
        return self._updater

    def save(self, path: StrPath) -> None:
        """Write all that the next call depends on, as data, for `load_function`.

        An input that was declared with no shape needs an earlier call, whose rank and axis 1 stay.
        """
        with self._turn, blaming(current_origin()):
            save_form(path, self._present_form(), self._returns, self._updater)

    def _present_form(self) -> Form:
        """The graph in primitives, for arguments like those of the last call."""
        with self._turn:
            graph = self._graph()
            if self._last_shapes is None or all(x.spec for x in graph.inputs):
                return graph.declared_form()
            return graph.form_for([Storage(shape) for shape in self._last_shapes])

    def _graph(self) -> FunctionGraph:
        graph, revision = self._resolved, revisions.latest
        if graph is None or revision != self._revision:
            pairs = list(self._updater.pairs) if self._updater else []
            if graph is None or pairs != graph.pairs or not graph.is_current():
                graph = self._resolved = FunctionGraph(self._definition, pairs)
                self._arguments = [
                    Storage((), x.dtype if x.spec else x.declared_dtype) for x in graph.inputs
                ]
                self._form: Form | None = None
                self._update: UpdatePlan | None = None
            self._revision = revision
        return graph

    def __call__(self, *arguments: ArrayLike) -> Any:
        with self._turn:
            values = self._run(arguments)[: len(self._definition.outputs)]
        return values[0] if self._returns is Tensor else values if self._returns else None

    def _run(self, arguments: Sequence[ArrayLike]) -> list[Any]:
        graph = self._graph()
        if len(arguments) != len(graph.inputs):
            names = ", ".join(x.name or "?" for x in graph.inputs)
            raise DTypeError(
                f"the function takes {len(graph.inputs)} arguments ({names}), got {len(arguments)}"
            )
        for x, storage, value in zip(graph.inputs, self._arguments, arguments, strict=True):
            storage.write(as_array(value, storage.dtype, f"the value for {x.label}"))
        form = graph.form_for(self._arguments)
        if form is not self._form:
            self._last_shapes = [storage.shape for storage in self._arguments]
            self._results = [Storage((), y.dtype) for y in form.outputs[: len(graph.fetched)]]
            self._form = form
        if self._updater and self._update is None:  # all ranks start from the same weights
            self._updater.ranks.broadcast([x.storage for x in graph.weights if x.storage])
        sources = form.sources(self._arguments)
        if form.on_demand:
            _promise(form.on_demand, self.backend, sources, form.promised)
        # These cost no copy, since updates go to a second buffer.
        before = [(x.storage, x.storage.snapshot()) for x in form.updates if x.storage]
        try:
            form.main(self.backend, sources, self._results + form.stored)
            values = [result.read().copy() for result in self._results]
            if self._updater and graph.pairs:
                _check_costs(graph, values)
        except (BadIndexError, NonFiniteError):  # a bad batch must not reach the statistics either
            for storage, snapshot in before:
                storage.write(snapshot.read())
            raise
        if self._updater and graph.pairs:
            self._apply_update(graph, self._updater)
        return values

    def _apply_update(self, graph: FunctionGraph, updater: UpdateRule) -> None:
        weights = [x.storage for x in graph.weights if x.storage]
        if self._update is None or self._update.weights != weights:  # nets can swap storages
            gradients = [x.storage for x in graph.applied if x.storage]
            for x, weight, gradient in zip(graph.weights, weights, gradients, strict=True):
                if (weight.shape, weight.dtype) != (gradient.shape, gradient.dtype):
                    raise ShapeError(
                        f"{x.label} is {weight.dtype} {weight.shape}, but its gradient is "
                        f"{gradient.dtype} {gradient.shape}",
                        fix="append each weight with its own gradient",
                    )
            self._update = UpdatePlan(updater, weights, gradients, leave_steps=False)
        self._update(self.backend)


def _check_costs(graph: FunctionGraph, values: Sequence[Any]) -> None:
    for y, value in zip(graph.fetched, values, strict=True):
        if y in graph.costs and not np.isfinite(value).all():
            raise NonFiniteError(
                f"the cost is {value.sum()}, so the weights were not updated",
                origin=y.origin,
                fix="lower the learning rate, and look for NaN in the inputs",
            )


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


def _promise(
    executable: Executable, backend: Backend, sources: Sequence[Storage], results: list[Storage]
) -> None:
    for storage in results:  # first, which frees the last promise's snapshots for this one
        storage.pending = None
    promise = _Promise(executable, backend, [source.snapshot() for source in sources], results)
    for storage in results:
        storage.pending = promise


def _listed(tensors: Tensors, role: str) -> list[Tensor]:
    listed: Any = [] if tensors is None else [tensors] if isinstance(tensors, Tensor) else tensors
    if not isinstance(listed, Sequence) or not all(isinstance(x, Tensor) for x in listed):
        raise DTypeError(f"a function's {role} must be tensors")
    return list(listed)


def _paired(pairs: Pairs, role: str) -> dict[Tensor, Tensor]:
    given: Any = pairs.items() if isinstance(pairs, Mapping) else () if pairs is None else pairs
    items = list(given) if isinstance(given, Iterable) and not is_tensor(given) else [given]
    for item in items:
        if not isinstance(item, Sequence) or [isinstance(x, Tensor) for x in item] != [True, True]:
            raise DTypeError(
                f"a function's {role} must be pairs of tensors",
                fix="give a dict or a list of pairs; wrap an array in dragonlite.constant()",
            )
    _require_distinct([x for x, _ in items], role)
    return dict(items)


def _require_distinct(tensors: Sequence[Tensor], role: str) -> None:
    if len(set(tensors)) < len(tensors):
        raise GraphError(f"a tensor is listed twice among the {role}")


def function(
    inputs: Tensors = None,
    outputs: Tensors = None,
    givens: Pairs = None,
    updater: UpdateRule | None = None,
    updates: Pairs = None,
) -> Function:
    """A callable that takes a value for each of `inputs` and returns those of `outputs`.

    Any tensor can be an input. Each value of `givens` is read in place of its key. After the
    outputs are computed, each key of `updates` takes its value, and `updater` makes its step.
    """
    with blaming(current_origin()):
        if updater is not None and (isinstance(updater, type) or not hasattr(updater, "pairs")):
            raise DTypeError(
                f"a function's updater cannot be {updater!r}",
                fix="make one, such as updaters.SGD(0.01), and append the weights to it",
            )
        definition = Definition(
            _listed(inputs, "inputs"),
            _listed(outputs, "outputs"),
            _paired(givens, "givens"),
            _paired(updates, "updates"),
            current_mode(),
        )
        _require_distinct([*definition.inputs, *definition.givens], "inputs and givens")
    returns = None if outputs is None else Tensor if isinstance(outputs, Tensor) else list
    return Function(definition, updater, returns)
