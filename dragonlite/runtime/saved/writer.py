"""Writing a function's graph, values and updater to a file."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from dragonlite.base.files import StrPath
from dragonlite.core.archive import FUNCTION, write_archive
from dragonlite.core.sizes import Dim, Shape
from dragonlite.core.storage import Storage
from dragonlite.errors import FormatError, GraphError, Origin
from dragonlite.graph.host import HostOp
from dragonlite.graph.op import PassThrough
from dragonlite.graph.primitives.elementwise import Identity
from dragonlite.graph.primitives.scan import Scan
from dragonlite.graph.requirements import Requirement
from dragonlite.graph.seeds import is_stream
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.proto import Message, graph_pb2
from dragonlite.runtime.function_graph import Definition, Form
from dragonlite.runtime.saved.attributes import fields_of, write_attribute, write_attributes
from dragonlite.runtime.saved.reader import RETURNS, NodeReader
from dragonlite.runtime.saved.sizes import SizeWriter, valid_utf8
from dragonlite.runtime.update import SavableRule, SeveralRules, UpdateRule

_NodeDef = graph_pb2.NodeDef


def save_form(
    path: StrPath, form: Form, definition: Definition, returns: type | None, rule: UpdateRule | None
) -> None:
    writer = _Writer()
    graph = writer.graph
    roots = [*form.returned, *form.costs, *form.gradients, *form.updates, *form.updates.values()]
    stated = (r for x in ancestors(roots, set(form.inputs)) for r in x.requirements)
    for requirement in sorted(stated, key=lambda r: r.serial):  # the order of checking
        writer.requirement(requirement)
    numbers = writer.nodes(form.inputs, [*roots, *form.weights], graph.nodes)
    graph.inputs.extend(numbers[x] for x in form.inputs)
    graph.outputs.extend(numbers[y] for y in form.returned)
    graph.input_names.extend(map(valid_utf8, definition.input_names))
    graph.output_names.extend(map(valid_utf8, definition.output_names))
    graph.returns = RETURNS.index(returns)
    for x, new in form.updates.items():
        graph.updates.add(variable=numbers[x], value=numbers[new])
    if isinstance(rule, SeveralRules):
        message = "the function cannot be saved, since it has several updaters"
        raise GraphError(message, fix="use dragonlite.save_checkpoint")
    if rule is not None:
        saved, updater = rule._saved() if isinstance(rule, SavableRule) else None, graph.updater
        if saved is None:
            raise _is_code(f"updater {type(rule).__name__}", None)
        updater.kind, updater.iteration = saved.kind, saved.iteration
        write_attributes(saved.settings, updater.settings, writer.sizes)
        updater.costs.extend(numbers[y] for y in form.costs)
        for w, gradient, own in zip(form.weights, form.gradients, saved.weights, strict=True):
            updater.weights.add(
                weight=numbers[w],
                gradient=numbers[gradient],
                lr_mult=own.lr_mult,
                decay_mult=own.decay_mult,
                history=[writer.tensor(storage, "") for storage in own.history],
            )
    try:
        NodeReader(graph, FUNCTION.version)  # better to hear of it now than at loading
    except FormatError as error:
        message = f"the function cannot be saved, since {error.message}"
        raise GraphError(message, origin=error.origin, fix="declare the inputs' shapes") from None
    values = [(name, storage.read()) for storage, (_, name) in writer.tensors.items()]
    write_archive(path, FUNCTION, graph, values)


def _is_code(what: str, origin: Origin | None) -> GraphError:
    return GraphError(
        f"the function cannot be saved: {what} is Python code, and files hold only data",
        origin=origin,
        fix="save a function without it, or just the weights with Workspace.save",
    )


class _Writer:
    def __init__(self) -> None:
        self.graph = graph_pb2.GraphDef()
        self.sizes = SizeWriter(self.graph.sizes)
        #: The number and the name of each value in the file.
        self.tensors: dict[Storage, tuple[int, str]] = {}
        self._origins: dict[Origin, int] = {}
        self._requirements: dict[tuple[Dim, bool], int] = {}

    def tensor(self, storage: Storage, name: str) -> int:
        """The number of `storage` among the file's values. It is added if it is new."""
        return self.tensors.setdefault(storage, (len(self.tensors), valid_utf8(name)))[0]

    def nodes(
        self, cuts: Sequence[Tensor], roots: Iterable[Tensor], into: Message
    ) -> dict[Tensor, int]:
        """Write the graph from `cuts` to `roots`, and return each node's number.

        `cuts` come first, as leaves with no value.
        """
        given = set(cuts)
        ordered = [*cuts, *(x for x in ancestors(roots, given) if x not in given)]
        numbers = {x: number for number, x in enumerate(ordered)}
        for number, x in enumerate(ordered):
            node = into.add(origin=self._origin(x.origin))
            if number < len(cuts) or x.op is None:
                self._leaf(x, node, None if number < len(cuts) else x.storage)
            else:
                self._computed(x, node, [numbers[parent] for parent in x.inputs])
        return numbers

    def _leaf(self, x: Tensor, node: Message, storage: Storage | None) -> None:
        node.name = valid_utf8(x.stated_name)
        self._spec(x.shape, x.dtype.name, node.spec)
        if storage is not None:
            node.tensor = self.tensor(storage, x.stated_name)
            if is_stream(storage):
                node.role = _NodeDef.RANDOM_STREAM
            elif x.is_variable:
                node.role = _NodeDef.VARIABLE if x.trainable else _NodeDef.STATISTIC

    def _computed(self, x: Tensor, node: Message, inputs: list[int]) -> None:
        op = x.op
        assert op is not None
        # The graph lists its updates, and has all the gradients that it needs.
        if isinstance(op, PassThrough) and op.saved_name is None:
            op, inputs = Identity(), inputs[:1]
        if op.saved_name is None:
            raise _is_code(getattr(op, "name", type(op).__name__), x.origin)
        node.op = op.saved_name
        node.inputs.extend(inputs)
        node.requirements.extend(dict.fromkeys(map(self.requirement, x.requirements)))
        if isinstance(op, Scan):
            self._body(op, node.scan)
        else:
            write_attributes(fields_of(op), node.attributes, self.sizes)
        if isinstance(op, HostOp):
            self._spec(x.shape, x.dtype.name, node.spec)

    def _body(self, op: Scan, body: Message) -> None:
        numbers = self.nodes(op.cuts, op.next_states + op.recorded, body.nodes)
        body.sequences, body.reverse = len(op.steps), op.reverse
        body.next_states.extend(numbers[x] for x in op.next_states)
        body.recorded.extend(numbers[x] for x in op.recorded)

    def _spec(self, shape: Shape, dtype: str, spec: Message) -> None:
        spec.dtype = dtype
        for dim in shape:
            spec.shape.add(**self.sizes.dim(dim))

    def _origin(self, origin: Origin | None) -> int | None:
        if origin is not None and origin not in self._origins:
            self._origins[origin] = len(self._origins)
            fields = dataclasses.asdict(origin).items()
            self.graph.origins.add(
                **{k: valid_utf8(v) if isinstance(v, str) else v for k, v in fields}
            )
        return None if origin is None else self._origins[origin]

    def requirement(self, requirement: Requirement) -> int:
        """The number of `requirement`. Equal ones share it, since only the first is reported."""
        key = requirement.slack, requirement.exact
        if key not in self._requirements:
            self._requirements[key] = len(self._requirements)
            saved = self.graph.requirements.add(
                slack=self.sizes.dim(requirement.slack),
                exact=requirement.exact,
                message=valid_utf8(requirement.message),
                fix=requirement.fix and valid_utf8(requirement.fix),
                origin=self._origin(requirement.origin),
            )
            for detail in requirement.details:
                write_attribute(detail, saved.details.add(), self.sizes)
        return self._requirements[key]
