"""A function's graph as it stands now, and its compiled forms for inputs of each rank."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dragonlite.backends.base import Backend
from dragonlite.base.recent import Recent
from dragonlite.core.sizes import Size, Sizes
from dragonlite.core.storage import Storage
from dragonlite.errors import GraphError, ShapeError, warn
from dragonlite.graph.requirements import Binder
from dragonlite.graph.scopes import Mode
from dragonlite.graph.specialization import Resolution, missing_value, with_known_shape
from dragonlite.graph.state import carried_updates, with_update
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, leaves
from dragonlite.graph.workspace import is_state
from dragonlite.runtime.cutting import (
    Results,
    Subgraph,
    determined,
    has_host_operators,
    operations_of,
)
from dragonlite.runtime.executable import Alarm, Shapes
from dragonlite.runtime.schedule import Scheduler, Stage
from dragonlite.runtime.segment import Segment
from dragonlite.runtime.signature import Pattern, Signatures, symbolic_shape

# Forms kept for one function. Only shapes that cannot be symbols make more than a few.
_KEPT_FORMS = 64
# Shapes of arguments whose form is remembered.
_KEPT_SHAPES = 128


@dataclass(frozen=True)
class Definition:
    """The arguments of a call to `function`."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    givens: Mapping[Tensor, Tensor]
    updates: Mapping[Tensor, Tensor]
    mode: Mode
    #: The costs behind the updater's gradients, where their graph lacks that, as after loading.
    costs: Sequence[Tensor] = ()
    #: The keys of inputs, and of outputs, that were given as a dict.
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()


@dataclass
class Form:
    """A function's graph in primitives for inputs of given ranks, and the stages that run it."""

    inputs: list[Tensor]
    #: The function's outputs, its other costs, and then the gradients that every call stores.
    outputs: list[Tensor]
    #: Among `outputs`: what a call returns, what must be finite, and the gradients of `weights`.
    returned: list[Tensor]
    costs: list[Tensor]
    gradients: list[Tensor]
    #: The leaves that the updater trains.
    weights: list[Tensor]
    updates: dict[Tensor, Tensor]
    #: Where the function's outputs and its other costs go.
    results: list[Storage]
    stages: list[Stage]
    #: The arguments, and the variables whose shapes vary, with what checks their shapes.
    sized: dict[Storage, Tensor]
    binder: Binder

    def sizes(self) -> Sizes:
        """The values of the symbols for the arguments as they are now."""
        return self.binder.bind(
            [x.shape for x in self.sized], [x.label for x in self.sized.values()]
        )

    def run(self, backend: Backend, alarms: list[Alarm] | None = None) -> None:
        for stage in self.stages:
            if isinstance(stage, Segment):
                stage.run(backend, alarms=alarms)
            else:
                stage.forward()


class FunctionGraph:
    """A function's graph with its named references resolved, and the `Form`s made from it.

    It is built at the first call and not sooner, since a referenced tensor may be declared late.
    """

    def __init__(
        self,
        definition: Definition,
        pairs: Sequence[tuple[Tensor, Tensor]],
        recomputes: bool = False,
    ):
        self._definition, self._recomputes = definition, recomputes
        self.pairs = pairs
        self.inputs = [x.resolved() for x in definition.inputs]
        #: Where a call puts the value of each input.
        self.arguments = [Storage((), x.dtype if x.spec else x.declared_dtype) for x in self.inputs]
        self.weights = [weight.resolved() for weight, _ in pairs]
        gradients = (gradient.resolved() for _, gradient in pairs)
        # A variable that serves as a gradient is read with the rest, before any update of it.
        self.applied = [x.copy() if x.op is None else x for x in gradients]
        self._updates = {x.resolved(): new for x, new in definition.updates.items()}
        for x in [*self.weights, *self._updates]:
            if x.op is not None or x in self.inputs:
                raise GraphError(f"{x.label} is not a variable, so it cannot be updated")
            if x.storage is None and not x.filler:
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
        #: Each gradient that a call computes, by its workspace and the name `<x>_grad`.
        self._named_gradients = {
            (workspace, f"{x.name}_grad"): gradient
            for gradient in reversed([*named, *self.applied])
            if gradient.stated_name and gradient.gradient_of
            if (workspace := (x := gradient.gradient_of[1]).workspace)
        }
        self._resolution = self._resolve()
        self._warn_of_a_replaced_model()
        self._shapeless = [
            x for x in self._resolution.nodes if x.op is None and x.spec is None and x not in given
        ]
        self._signatures = Signatures()
        self._forms: dict[tuple[Pattern, ...], Form | None] = {}
        self._by_shapes: Recent[Shapes, Form] = Recent(_KEPT_SHAPES)
        variables = (x for x in self._resolution.nodes if x.op is None and x not in given)
        self._resizable = [x for x in variables if x.spec is None or _has_symbols(x)]

    def _resolve(self) -> Resolution:
        roots = [*self.fetched, *self.applied, *self._optional, *self._updates]
        givens = {x.resolved(): new for x, new in self._definition.givens.items()}
        roots += self._updates.values()
        return Resolution(roots, set(self.inputs), givens, self._definition.mode)

    def _warn_of_a_replaced_model(self) -> None:
        """Warn if the outputs read other variables in place of some that the updater trains."""
        if not self.weights or set(self.costs).issubset(self._definition.outputs):
            return
        behind_outputs, behind_costs = (
            {x for x in Resolution(roots, set(self.inputs)).nodes if is_state(x) and x.trainable}
            for roots in (self._definition.outputs, self.costs)
        )
        trained = [x for x in self.weights if x in behind_costs - behind_outputs]
        untrained = [x for x in behind_outputs - behind_costs if x.lr_mult != 0]
        if trained and untrained:
            other = min(untrained, key=lambda x: x.serial)
            warn(
                f"the updater trains {trained[0].label}, but the function's outputs come from "
                f"{other.label}, which it does not train",
                "after building a model again, make a new updater and append the new gradients",
            )

    def name_gradients(self) -> None:
        """Make each `<x>_grad` mean the gradient that a call has just computed."""
        for (workspace, name), gradient in self._named_gradients.items():
            workspace.latest_gradients[name] = gradient

    def is_current(self) -> bool:
        """Whether every model that it calls would still build the same graph."""
        forms = [form for form in self._forms.values() if form]
        nodes = (x for form in forms for x in ancestors(form.outputs, set(form.inputs)))
        return self._resolve().nodes == self._resolution.nodes and all(
            x.remake is None or x.remake(self._definition.mode) is None for x in nodes
        )

    def _held_shapes(self) -> list[Pattern]:
        return [x.storage.shape for x in self._shapeless if x.storage and x.spec is None]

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

    def form_for(self, shapes: Shapes) -> Form:
        """The form for arguments of these shapes, and for the variables as they are now."""
        key = shapes + tuple([x.storage.shape for x in self._resizable if x.storage])
        return self._by_shapes.find(key, self._choose_form, shapes)

    def _choose_form(self, shapes: Shapes) -> Form:
        free = [shape for x, shape in zip(self.inputs, shapes, strict=True) if x.spec is None]
        held = self._held_shapes()
        general = (*self._signatures.patterns(free), *held)
        try:
            if general not in self._forms:
                self._forms[general] = self.specialize(general, shapes)
        except ShapeError:
            if not any(x.filler for x in self._shapeless):  # or it may work once they are sized
                self._forms[general] = None
        if form := self._forms.get(general):
            variables = tuple([storage.shape for storage in form.sized][len(shapes) :])
            with contextlib.suppress(ShapeError):
                form.binder.bind(shapes + variables, [x.label for x in form.sized.values()])
                return form
        # Symbols cannot broadcast as 1 does, nor size a filter. With constants, either the graph
        # works or the error has real numbers in it.
        exact: tuple[Pattern, ...] = (*free, *held)
        form = self._forms[exact] = self._forms.get(exact) or self.specialize(exact, shapes)
        return form

    def specialize(self, patterns: Sequence[Pattern], shapes: Shapes) -> Form:
        """Build the form for arguments of these `shapes`.

        `patterns` are only for the inputs that were declared with no shape.
        """
        if len(self._forms) > _KEPT_FORMS:
            del self._forms[next(iter(self._forms))]
        remaining = iter(patterns)
        done: dict[Tensor, Any] = {}
        for x, shape in zip(self.inputs, shapes, strict=True):
            done[x] = x
            if x.spec is None:
                dims = symbolic_shape(x.stated_name, next(remaining), shape)
                done[x] = Tensor.leaf(dims, x.declared_dtype)
                done[x].name = x.stated_name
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
        results = [Storage((), y.dtype) for y in outputs[: len(self.fetched)]]
        stored = results + _storages_for(self.applied, outputs[len(self.fetched) :])
        values = dict(zip(stored, outputs, strict=True))
        named = list(optional.values())
        on_demand = dict(zip(_storages_for(list(optional), named), named, strict=True))
        roots = [*outputs, *named, *updates, *updates.values()]
        if has_host_operators(inputs, roots):  # a look at a gradient must not run Python again
            values, on_demand = values | on_demand, {}

        sized = dict(zip(self.arguments, inputs, strict=True))
        sized |= {x.storage: x for x in leaves(roots, given) if x.storage and _has_symbols(x)}
        computed = ancestors([*values.values(), *updates.values(), *stated], given)
        requirements = [r for node in computed if node not in given for r in node.requirements]
        weights = [self._variable(x, done) for x in self.weights]
        operations = operations_of(sized, Results(values, updates, requirements, weights))
        if on_demand:  # nothing wants these, so they are dropped, and a look computes them
            operations.append(Subgraph(sized, Results(on_demand)))
        scheduler = Scheduler(operations, values.keys(), recomputes=self._recomputes)
        return Form(
            inputs=inputs,
            outputs=outputs,
            returned=outputs[: len(self._definition.outputs)],
            costs=[done[y] for y in self.costs],
            gradients=[done[y] for y in self.applied],
            weights=weights,
            updates=updates,
            results=results,
            stages=scheduler.schedule(operations).stages,
            sized=sized,
            binder=determined(list(sized.values()), requirements),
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


def _has_symbols(x: Tensor) -> bool:
    return any(isinstance(dim, Size) for dim in x.shape)


def _storages_for(gradients: Sequence[Tensor], values: Sequence[Tensor]) -> list[Storage]:
    """Where each declared gradient keeps the value of its specialised one."""
    storages = []
    for declared, specialized in zip(gradients, values, strict=True):
        declared.storage = declared.storage or Storage((), specialized.dtype)
        storages.append(declared.storage)
    return storages
