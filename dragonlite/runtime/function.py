"""`function`: a graph as a Python callable, NumPy in and NumPy out."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.backends.base import Backend
from dragonlite.backends.cuda.backend import CudaBackend
from dragonlite.base.files import StrPath
from dragonlite.core.arrays import as_array
from dragonlite.core.revisions import revisions
from dragonlite.core.storage import Storage
from dragonlite.errors import (
    BadIndexError,
    DTypeError,
    GraphError,
    NonFiniteError,
    ShapeError,
    blaming,
)
from dragonlite.graph.defaults import get_default_workspace
from dragonlite.graph.op import is_tensor
from dragonlite.graph.scopes import Device, current_device, current_mode, current_origin
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.workspace import Workspace
from dragonlite.runtime.devices import backend_for
from dragonlite.runtime.executable import Executable
from dragonlite.runtime.function_graph import Definition, Form, FunctionGraph
from dragonlite.runtime.gpu_arrays import GpuArray, is_on_gpu
from dragonlite.runtime.lookahead import Lookahead
from dragonlite.runtime.saved.writer import save_form
from dragonlite.runtime.update import UpdatePlan, UpdateRule

if TYPE_CHECKING:
    from dragonlite.report.diagram import Diagram

Tensors: TypeAlias = Tensor | Sequence[Tensor] | None
Pairs: TypeAlias = Mapping[Tensor, Tensor] | Iterable[tuple[Tensor, Tensor]] | None
#: Each storage that a call changes, with its old value.
_Snapshots: TypeAlias = list[tuple[Storage, Storage]]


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
        self._lookahead: Lookahead | None = None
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

    # What follows imports on use, since most scripts never look at their functions.
    def explain(self) -> None:
        """Print the compiled plan: each kernel, what it computes, and the lines it comes from."""
        from dragonlite.runtime.explanation import explanation

        with self._turn, blaming(current_origin()):
            lines = explanation(self._present_form().main, self.backend)
            if self._update:
                lines += ["", "The update:", *explanation(self._update._executable, self.backend)]
        print(*lines, sep="\n")

    def draw(self, path: StrPath, rankdir: str = "TB") -> None:
        """Write a diagram of the outputs' graph, in the format that `path` ends with."""
        from dragonlite.report.drawing import write_diagram

        with blaming(current_origin()):
            write_diagram(self._diagram(), path, rankdir)

    def _repr_svg_(self) -> str | None:
        """How a notebook shows it, once its shapes are known."""
        from dragonlite.report.svg import as_svg

        try:
            return as_svg(self._diagram())
        except GraphError:
            return None

    def _diagram(self) -> Diagram:
        from dragonlite.report.graphs import graph_diagram

        form = self._present_form()
        names = [y.name or f"output {n}" for n, y in enumerate(self._definition.outputs)]
        sizes = form.main.last_sizes if isinstance(form.main, Executable) else None
        return graph_diagram(form.inputs, list(zip(names, form.returned, strict=True)), sizes)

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
            values = self._run(arguments)
        return values[0] if self._returns is Tensor else values if self._returns else None

    def _run(self, arguments: Sequence[ArrayLike]) -> list[Any]:
        graph = self._graph()
        if len(arguments) != len(graph.inputs):
            names = ", ".join(x.name or "?" for x in graph.inputs)
            raise DTypeError(
                f"the function takes {len(graph.inputs)} arguments ({names}), got {len(arguments)}"
            )
        if self._updater and not graph.pairs:
            advice = "append((w, dw)) each weight to it, with an lr_mult that is not 0"
            warnings.warn(f"the updater has nothing to train; {advice}", stacklevel=3)
        gpu = None  # if an argument is on one, the results go there too
        for x, storage, value in zip(graph.inputs, self._arguments, arguments, strict=True):
            if type(value) is not np.ndarray and is_on_gpu(value):
                array = GpuArray(value, storage.dtype, f"the value for {x.label}")
                array.write_to(storage)
                gpu = array.gpu
            else:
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
        if self.device.kind == "gpu" and self._trains_in_one_launch(graph, form):
            self._train_in_one_launch(graph, form, sources, before)
        else:
            self._run_in_stages(graph, form, sources, before)
        results = self._results[: len(self._definition.outputs)]
        return [gpu.copy_out(x) if gpu else x.read().copy() for x in results]

    def _run_in_stages(
        self, graph: FunctionGraph, form: Form, sources: list[Storage], before: _Snapshots
    ) -> None:
        try:
            form.main(self.backend, sources, self._results + form.stored)
            if self._updater and graph.pairs:
                pairs = zip(graph.fetched, self._results, strict=True)
                _check_costs([(y, result.read()) for y, result in pairs if y in graph.costs])
        except BaseException:  # a bad batch must not reach the statistics either
            for storage, snapshot in before:
                storage.restore(snapshot)
            raise
        if self._updater and graph.pairs:
            self._update_plan(graph, self._updater)(self.backend)

    def _trains_in_one_launch(self, graph: FunctionGraph, form: Form) -> bool:
        alone = self._updater is not None and self._updater.ranks.size == 1
        return alone and bool(graph.pairs) and isinstance(form.main, Executable)

    def _train_in_one_launch(
        self, graph: FunctionGraph, form: Form, sources: list[Storage], before: _Snapshots
    ) -> None:
        """The GPU checks the costs and the indices itself, and a bad update is undone."""
        backend, updater = self.backend, self._updater
        assert isinstance(backend, CudaBackend) and updater
        if self._lookahead is None or self._lookahead.backend is not backend:
            self._lookahead = Lookahead(backend)
        results = zip(graph.fetched, self._results, strict=True)
        costs = {y: result for y, result in results if y in graph.costs}

        def conclude(values: list[Any], failed: bool, bad_index: BadIndexError | None) -> None:
            if failed:
                updater.take_back()
            if bad_index:
                raise bad_index
            _check_costs(zip(costs, values, strict=True))

        try:
            with self._lookahead.step():
                form.main(backend, sources, self._results + form.stored)
                update = self._update_plan(graph, updater)
                state = [*((x, x) for x in update.updated), *before]
                self._lookahead.check(list(costs.values()), state, conclude)
                update(backend)
        finally:
            self._lookahead.settle()

    def _update_plan(self, graph: FunctionGraph, updater: UpdateRule) -> UpdatePlan:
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
        return self._update


def _check_costs(costs: Iterable[tuple[Tensor, Any]]) -> None:
    for y, value in costs:
        if not np.isfinite(value).all():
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
