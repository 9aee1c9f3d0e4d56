"""A function's graph as it stands now, and its compiled forms for inputs of each rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dragonlite.core.storage import Storage
from dragonlite.errors import GraphError, ShapeError
from dragonlite.graph.scopes import Mode
from dragonlite.graph.specialization import Resolution, missing_value, with_known_shape
from dragonlite.graph.state import carried_updates, with_update
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, leaves
from dragonlite.runtime.executable import Executable, Part, Shapes
from dragonlite.runtime.pipeline import Pipeline, has_host_operators
from dragonlite.runtime.signature import Pattern, Signatures, symbolic_shape

# Forms kept for one function. Only shapes that cannot be symbols make more than a few.
_KEPT_FORMS = 64


@dataclass(frozen=True)
class Definition:
    """What `function` was told."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    givens: Mapping[Tensor, Tensor]
    updates: Mapping[Tensor, Tensor]
    mode: Mode
    #: Costs of the updater's gradients that their graph does not tell, as after loading.
    costs: Sequence[Tensor] = ()


@dataclass
class Form:
    """The graph in primitives. The executables take `inputs` and then `held`."""

    inputs: list[Tensor]
    held: list[Tensor]
    #: The function's outputs, its other costs, and then the gradients that `stored` takes.
    outputs: list[Tensor]
    #: Among `outputs`: what a call returns, what must be finite, and the gradients of `weights`.
    returned: list[Tensor]
    costs: list[Tensor]
    gradients: list[Tensor]
    #: The leaves that the updater trains.
    weights: list[Tensor]
    updates: dict[Tensor, Tensor]
    main: Executable | Pipeline
    stored: list[Storage]
    #: Computes the named gradients that no updater needs into `promised`, if one is asked for.
    on_demand: Executable | None
    promised: list[Storage]

    def sources(self, arguments: Sequence[Storage]) -> list[Storage]:
        return [*arguments, *(x.storage for x in self.held if x.storage)]


class FunctionGraph:
    """References resolve now, and not sooner: their tensors may be declared late."""

    def __init__(self, definition: Definition, pairs: Sequence[tuple[Tensor, Tensor]]):
        self._definition = definition
        self.pairs = pairs
        self.inputs = [x.resolved() for x in definition.inputs]
        self.weights = [weight.resolved() for weight, _ in pairs]
        gradients = (gradient.resolved() for _, gradient in pairs)
        # A variable that serves as a gradient is read with the rest, before any update of it.
        self.applied = [x.copy() if x.op is None else x for x in gradients]
        self._updates = {x.resolved(): new for x, new in definition.updates.items()}
        for x in [*self.weights, *self._updates]:
            if x.op is not None or x in self.inputs:
                raise GraphError(f"{x.label} is not a variable, so it cannot be updated")
            if x.storage is None:
                raise missing_value(x)
        given = set(self.inputs)
        upstream = [x.resolved() for x in ancestors(self.applied, given) if x not in given]
        found = (x.gradient_of[0] for x in upstream if x.gradient_of)
        self.costs = list(dict.fromkeys([*definition.costs, *found]))
        outputs = definition.outputs
        self.fetched = [*outputs, *(y for y in self.costs if y not in outputs)]
        named = dict.fromkeys(g for y in outputs for g in y.resolved().gradients)
        applied = set(self.applied)
        self._optional = [gradient for gradient in named if gradient not in applied]
        self._resolution = self._resolve()
        self._shapeless = [
            x for x in self._resolution.nodes if x.op is None and x.spec is None and x not in given
        ]
        self._signatures = Signatures()
        self._forms: dict[tuple[Pattern, ...], Form | None] = {}

    def _resolve(self) -> Resolution:
        roots = [*self.fetched, *self.applied, *self._optional, *self._updates]
        givens = {x.resolved(): new for x, new in self._definition.givens.items()}
        roots += self._updates.values()
        return Resolution(roots, set(self.inputs), givens, self._definition.mode)

    def is_current(self) -> bool:
        """Whether every model that it calls would still build the same graph."""
        forms = [form for form in self._forms.values() if form]
        nodes = (x for form in forms for x in ancestors(form.outputs, set(form.inputs)))
        return self._resolve().nodes == self._resolution.nodes and all(
            x.remake is None or x.remake(self._definition.mode) is None for x in nodes
        )

    def _held_shapes(self) -> list[Pattern]:
        return [x.storage.shape for x in self._shapeless if x.storage]

    def declared_form(self) -> Form:
        """The form for every call, if each input has a declared shape."""
        if unknown := [x.label for x in self.inputs if x.spec is None]:
            raise GraphError(
                f"the shape of {unknown[0]} is not known until the function is called",
                fix="call it once first, or declare the shape, with None for a size that varies",
            )
        key = tuple(self._held_shapes())
        form = self._forms.get(key) or self.specialize(key, ((),) * len(self.inputs))
        self._forms[key] = form
        return form

    def form_for(self, arguments: Sequence[Storage]) -> Form:
        shapes = tuple(storage.shape for storage in arguments)
        free = [shape for x, shape in zip(self.inputs, shapes, strict=True) if x.spec is None]
        held = self._held_shapes()
        general = (*self._signatures.patterns(free), *held)
        try:
            if general not in self._forms:
                self._forms[general] = None
                self._forms[general] = self.specialize(general, shapes)
            if form := self._forms[general]:
                form.main.bind(tuple([source.shape for source in form.sources(arguments)]))
                return form
        except ShapeError:
            pass
        # Symbols cannot broadcast as 1 does, nor size a filter. With constants, either the graph
        # works or the error has real numbers in it.
        exact: tuple[Pattern, ...] = (*free, *held)
        form = self._forms[exact] = self._forms.get(exact) or self.specialize(exact, shapes)
        return form

    def specialize(self, patterns: Sequence[Pattern], shapes: Shapes) -> Form:
        """`patterns` are for the inputs that were declared with no shape; `shapes` are for all."""
        if len(self._forms) > _KEPT_FORMS:
            del self._forms[next(iter(self._forms))]
        remaining = iter(patterns)
        done: dict[Tensor, Any] = {}
        for x, shape in zip(self.inputs, shapes, strict=True):
            done[x] = x
            if x.spec is None:
                dims = symbolic_shape(x.name, next(remaining), shape)
                done[x] = Tensor.leaf(dims, x.declared_dtype)
                done[x].name = x.name
        inputs = list(done.values())
        given = set(inputs)

        outputs = self._resolution.specialize(self.fetched + self.applied, done)
        stated = []
        for x, new in self._updates.items():
            (value,) = self._resolution.specialize([new], done)
            stated.append(with_update(value, self._variable(x, done), value))
        updates = carried_updates([*outputs, *stated], given)
        for x in leaves([*outputs, *updates.values()], given):
            if x.storage is None:
                raise missing_value(x)
        optional = self._possible_gradients(done, given)
        stored = _storages_for(self.applied, outputs[len(self.fetched) :])
        later = list(optional.values())
        promised = _storages_for(list(optional), later)
        on_host = has_host_operators(inputs, [*outputs, *later, *updates.values()])
        if on_host:  # a look at a gradient must not run Python code again
            outputs, stored, later, promised = outputs + later, stored + promised, [], []

        held = leaves([*outputs, *later, *updates, *updates.values()], given)
        if on_host:
            main: Executable | Pipeline = Pipeline(inputs + held, outputs, updates)
        else:
            requirements = [r for node in stated for r in node.requirements]
            main = Executable(Part(inputs + held, outputs, updates), requirements=requirements)
        on_demand = Executable(Part(inputs + held, later)) if later else None
        return Form(
            inputs=inputs,
            held=held,
            outputs=outputs,
            returned=outputs[: len(self._definition.outputs)],
            costs=[done[y] for y in self.costs],
            gradients=[done[y] for y in self.applied],
            weights=[self._variable(x, done) for x in self.weights],
            updates=updates,
            main=main,
            stored=stored,
            on_demand=on_demand,
            promised=promised,
        )

    def _variable(self, x: Tensor, done: dict[Tensor, Any]) -> Tensor:
        """The leaf that takes `x`'s new value, also where a given is read in its place."""
        (read,) = self._resolution.specialize([x], done)
        return read if read.op is None else with_known_shape(x)

    def _possible_gradients(
        self, done: dict[Tensor, Any], given: set[Tensor]
    ) -> dict[Tensor, Tensor]:
        """The named gradients, but for those of what lies behind an input or has no value."""
        found = {}
        for gradient in self._optional:
            try:
                (found[gradient],) = self._resolution.specialize([gradient], done)
            except GraphError:
                continue
        unknown: set[Tensor] = set()
        for node in ancestors(found.values(), given):
            valueless = node.op is None and node.storage is None
            if node not in given and (valueless or not unknown.isdisjoint(node.inputs)):
                unknown.add(node)
        return {gradient: y for gradient, y in found.items() if y not in unknown}


def _storages_for(gradients: Sequence[Tensor], values: Sequence[Tensor]) -> list[Storage]:
    """Where each declared gradient keeps the value of its specialised one."""
    storages = []
    for declared, specialized in zip(gradients, values, strict=True):
        declared.storage = declared.storage or Storage((), specialized.dtype)
        storages.append(declared.storage)
    return storages
