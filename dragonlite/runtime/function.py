"""`function`: a graph as a Python callable, NumPy in and NumPy out."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.backends.base import Backend
from dragonlite.base.files import StrPath
from dragonlite.base.turns import Turn
from dragonlite.core.arrays import as_array
from dragonlite.core.memory import Array
from dragonlite.core.revisions import revisions
from dragonlite.core.storage import Storage
from dragonlite.errors import (
    DTypeError,
    GraphError,
    NonFiniteError,
    blaming,
)
from dragonlite.graph.defaults import get_default_workspace
from dragonlite.graph.op import is_tensor
from dragonlite.graph.scopes import (
    Device,
    Mode,
    chooses_to_recompute,
    chosen_precision,
    current_device,
    current_mode,
    current_origin,
    phase_scope,
)
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.workspace import Workspace
from dragonlite.runtime.devices import backend_for
from dragonlite.runtime.executable import Alarm, Shapes
from dragonlite.runtime.function_graph import Definition, Form, FunctionGraph
from dragonlite.runtime.gpu_arrays import GpuArray, is_on_gpu
from dragonlite.runtime.non_finite import explained
from dragonlite.runtime.saved.writer import save_form
from dragonlite.runtime.step import Step, Work
from dragonlite.runtime.update import SeveralRules, UpdateRule

if TYPE_CHECKING:
    from dragonlite.report.diagram import Diagram

Tensors: TypeAlias = Tensor | Sequence[Tensor] | Mapping[str, Tensor] | None
Pairs: TypeAlias = Mapping[Tensor, Tensor] | Iterable[tuple[Tensor, Tensor]] | None


class Function:
    """A graph as a callable. It compiles on its first call; later ones may have other sizes."""

    def __init__(
        self,
        definition: Definition,
        updater: UpdateRule | None,
        returns: type | None,
        workspace: Workspace | None = None,
    ):
        self._definition, self._updater, self._returns = definition, updater, returns
        spaces = (x.workspace for x in (*definition.outputs, *definition.inputs) if x.workspace)
        self.workspace = workspace or next(spaces, None) or get_default_workspace()
        scoped = (x.device for x in (*definition.outputs, *definition.inputs) if x.device)
        self.device = current_device() or next(scoped, None) or Device.default()
        self._recomputes = chooses_to_recompute()
        self._resolved: FunctionGraph | None = None
        self._revision = revisions.latest
        #: The shapes of the last call's arguments.
        self._last_shapes: Shapes | None = None
        self._step = Step(updater, leave_steps=False) if updater else None
        #: The graph whose weights all ranks have taken from rank 0.
        self._synchronized: FunctionGraph | None = None
        self._turn = Turn()  # calls share the storages of arguments and results

    def __reduce__(self) -> NoReturn:
        raise DTypeError(
            "a function cannot be pickled or copied", fix="use its save, and load_function"
        )

    @property
    def backend(self) -> Backend:
        return backend_for(self.device)

    @property
    def updater(self) -> Any:
        """The updater or the list of them that it was given or loaded with, or None."""
        return self._updater.rules if isinstance(self._updater, SeveralRules) else self._updater

    def save(self, path: StrPath) -> None:
        """Write all that the next call depends on, as data, for `load_function`.

        An input that was declared with no shape needs an earlier call, whose rank and axis 1 stay.
        """
        with self._turn.lock, blaming(current_origin()):
            save_form(path, self._present_form(), self._definition, self._returns, self._updater)

    # These methods import `report` on use, since most scripts never look at their functions.
    def explain(self) -> None:
        """Print the compiled plan: each kernel, what it computes, and the lines it comes from."""
        from dragonlite.runtime.explanation import explanation, kernel_lines

        with self._turn.lock, blaming(current_origin()):
            lines = explanation(self._present_form().stages, self.backend)
            if self._step and self._step.update:
                lines += [
                    "",
                    "The update:",
                    *kernel_lines(self._step.update.executable, self.backend),
                ]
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
        from dragonlite.runtime.explanation import forward_executable

        form = self._present_form()
        names = [y.stated_name or f"output {n}" for n, y in enumerate(self._definition.outputs)]
        sizes = forward_executable(form.stages[0]).last_sizes if len(form.stages) == 1 else None
        return graph_diagram(form.inputs, list(zip(names, form.returned, strict=True)), sizes)

    def _present_form(self) -> Form:
        """The graph in primitives, for arguments like those of the last call."""
        with self._turn.lock:
            graph = self._graph()
            if self._last_shapes is None or all(x.spec for x in graph.inputs):
                return graph.declared_form()
            return graph.form_for(self._last_shapes)

    def _graph(self) -> FunctionGraph:
        graph, revision = self._resolved, revisions.latest
        if graph is None or revision != self._revision:
            pairs = list(self._updater.pairs) if self._updater else []
            if graph is None or pairs != graph.pairs or not graph.is_current():
                graph = self._resolved = FunctionGraph(self._definition, pairs, self._recomputes)
            self._revision = revision
        return graph

    def __call__(self, /, *arguments: ArrayLike, **named: ArrayLike) -> Any:
        with self._turn.lock:
            values = self._run(self._in_order(arguments, named) if named else arguments)
        if names := self._definition.output_names:
            return dict(zip(names, values, strict=True))
        return values[0] if self._returns is Tensor else values if self._returns else None

    def _in_order(
        self, arguments: Sequence[ArrayLike], named: Mapping[str, ArrayLike]
    ) -> list[ArrayLike]:
        """The arguments in the inputs' order. A keyword is an input's key or its declared name."""
        stated = [x.stated_name.rpartition("/")[2] for x in self._graph().inputs]
        names = list(self._definition.input_names) or [
            name if name in named else _without_number(name, named) for name in stated
        ]
        wanted = names[len(arguments) :]
        if sorted(wanted) != sorted(named):
            raise DTypeError(
                (
                    f"the function takes ({', '.join(x or '?' for x in names)}), got "
                    f"{len(arguments)} arguments and {', '.join(named)}"
                ),
                fix="give each once; to choose their names, give function its inputs as a dict",
            )
        return [*arguments, *(named[name] for name in wanted)]

    def _run(self, arguments: Sequence[ArrayLike]) -> list[Any]:
        graph = self._graph()
        if len(arguments) != len(graph.inputs):
            names = ", ".join(x.stated_name or "?" for x in graph.inputs)
            raise DTypeError(
                f"the function takes {len(graph.inputs)} arguments ({names}), got {len(arguments)}"
            )
        if self._updater and not graph.pairs:
            advice = "append((w, dw)) each weight to it, with an lr_mult that is not 0"
            warnings.warn(f"the updater has nothing to train; {advice}", stacklevel=3)
        gpu = None  # if an argument is on one, the results go there too
        for x, storage, value in zip(graph.inputs, graph.arguments, arguments, strict=True):
            if type(value) is not np.ndarray and is_on_gpu(value):
                array = GpuArray(value, storage.dtype, f"the value for {x.label}")
                array.write_to(storage)
                gpu = array.gpu
            else:
                storage.write(as_array(value, storage.dtype, f"the value for {x.label}"))
        shapes = tuple([storage.shape for storage in graph.arguments])
        form, self._last_shapes = graph.form_for(shapes), shapes
        if self._updater and self._step and graph.pairs:
            if self._synchronized is not graph:
                self._updater.ranks.broadcast([x.storage for x in graph.weights if x.storage])
                self._synchronized = graph
            try:
                self._step.run(self.backend, _Call(graph, form, self.backend))
            finally:
                self._step.settle()
        else:
            form.run(self.backend)
        graph.name_gradients()
        results = form.results[: len(self._definition.outputs)]
        return [gpu.copy_out(x) if gpu else x.read().copy() for x in results]


def _without_number(name: str, known: Container[str]) -> str:
    """`name` without its final `_<number>`, if the rest is `known`.

    A tensor that is declared again, as in a notebook, gets such a number.
    """
    base, _, number = name.rpartition("_")
    return base if number.isdecimal() and base in known else name


class _Call(Work):
    """A call of a function that has an updater, as the work of a `Step`."""

    passes = 1

    def __init__(self, graph: FunctionGraph, form: Form, backend: Backend):
        self._graph, self._form, self._backend = graph, form, backend
        results = zip(graph.fetched, form.results, strict=True)
        self._costs = {y: result for y, result in results if y in graph.costs}
        self.state = [x.storage for x in form.updates if x.storage]

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self._graph.weights, self._graph.applied, strict=True))

    def can_run_ahead(self) -> bool:
        return len(self._form.stages) == 1

    def run(self, number: int, alarms: list[Alarm] | None) -> list[Storage]:
        self._form.run(self._backend, alarms)
        return list(self._costs.values())

    def loss_error(self, costs: Sequence[Array]) -> NonFiniteError:
        values = dict(zip(self._costs, costs, strict=True))
        y = min(values, key=lambda y: bool(np.isfinite(values[y]).all()))
        error = NonFiniteError(
            f"the cost is {values[y].sum()}, so the weights were not updated",
            origin=y.origin,
            fix="keep that operator's inputs in its range; if they grew, lower the learning rate",
        )
        return explained(error, self._form, self._form.costs[self._graph.costs.index(y)])

    def gradient_error(self, gradients: Sequence[Tensor]) -> NonFiniteError:
        weight = next((w for w, gradient in self.pairs()[::-1] if gradient in gradients), None)
        what = "a gradient" if weight is None else f"the gradient of {weight.label}"
        error = NonFiniteError(
            f"{what} has a NaN or an infinity, so the weights were not updated",
            origin=current_origin(),
            fix="look for a sqrt, log, power or division at 0, and add a small number there",
        )
        if weight is None:
            return error
        return explained(error, self._form, self._form.gradients[self._graph.weights.index(weight)])


def _listed(tensors: Tensors, role: str) -> list[Tensor]:
    if isinstance(tensors, Mapping) and all(isinstance(key, str) for key in tensors):
        tensors = list(tensors.values())
    listed: Any = [] if tensors is None else [tensors] if isinstance(tensors, Tensor) else tensors
    if not isinstance(listed, Sequence) or not all(isinstance(x, Tensor) for x in listed):
        raise DTypeError(f"a function's {role} must be tensors")
    return list(listed)


class Internals(NamedTuple):
    """What an exporter needs of a function."""

    definition: Definition
    graph: FunctionGraph
    #: The shapes of the last call's arguments.
    last_shapes: Shapes | None


def internals_of(call: Function) -> Internals:
    return Internals(call._definition, call._graph(), call._last_shapes)


def redefine(call: Function, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Have `call` compute this graph, which is specialised already, in place of its own."""
    with call._turn.lock:
        call._definition = dataclasses.replace(
            call._definition, inputs=inputs, outputs=outputs, givens={}, updates={}, costs=()
        )
        call._resolved = None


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
    updater: UpdateRule | Sequence[UpdateRule] | None = None,
    updates: Pairs = None,
    *,
    phase: str | None = None,
) -> Function:
    """A callable that takes a value for each of `inputs` and returns those of `outputs`.

    Any tensor can be an input. Each value of `givens` is read in place of its key. After the
    outputs are computed, each key of `updates` takes its value, and `updater` makes its step,
    or each of a list does. Outputs that are given as a dict come back as one. `phase` does what a
    `phase_scope` round this call would.
    """
    with blaming(current_origin()), nullcontext() if phase is None else phase_scope(phase):
        rules = (
            [] if updater is None else list(updater) if isinstance(updater, Sequence) else [updater]
        )
        for rule in rules:
            if isinstance(rule, type) or not hasattr(rule, "pairs"):
                raise DTypeError(
                    f"a function's updater cannot be {rule!r}",
                    fix="make one, such as updaters.SGD(0.01).minimize(loss, model)",
                )
        definition = Definition(
            _listed(inputs, "inputs"),
            _listed(outputs, "outputs"),
            _paired(givens, "givens"),
            _paired(updates, "updates"),
            current_mode().over(Mode(precision=chosen_precision())),
            input_names=list(inputs) if isinstance(inputs, Mapping) else (),
            output_names=list(outputs) if isinstance(outputs, Mapping) else (),
        )
        _require_distinct([*definition.inputs, *definition.givens], "inputs and givens")
    returns = None if outputs is None else Tensor if isinstance(outputs, Tensor) else list
    return Function(
        definition, SeveralRules(rules) if rules[1:] else next(iter(rules), None), returns
    )
