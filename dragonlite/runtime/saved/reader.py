"""Reading a saved function. Every node passes its shape rule again, since a file is not trusted."""

from __future__ import annotations

import re
from collections.abc import Sequence

import dragonlite.graph.primitives.markers
import dragonlite.graph.primitives.matching
import dragonlite.graph.primitives.nonzero
import dragonlite.graph.primitives.quantization
import dragonlite.ops  # noqa: F401  (importing an operator registers its saved name)
from dragonlite.core.archive import Archive, stored_dtype
from dragonlite.core.dtypes import is_float
from dragonlite.core.sizes import Dim, Shape, Size
from dragonlite.core.storage import Storage
from dragonlite.errors import Error, FormatError, Origin
from dragonlite.graph.host import HostOp
from dragonlite.graph.multiple import Bundle
from dragonlite.graph.op import SAVED_OPERATORS, Spec
from dragonlite.graph.primitives.elementwise import Identity
from dragonlite.graph.primitives.scan import Scan
from dragonlite.graph.requirements import Requirement, collect_requirements
from dragonlite.graph.scopes import Mode, chosen_precision, origin_scope
from dragonlite.graph.seeds import count_as_stream
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.workspace import Workspace
from dragonlite.proto import Message, graph_pb2
from dragonlite.runtime.function_graph import Definition
from dragonlite.runtime.saved.attributes import as_type, read_attribute, read_attributes
from dragonlite.runtime.saved.migrations import migrate
from dragonlite.runtime.saved.sizes import SizeReader, entry
from dragonlite.runtime.saved.validation import check_shape, validated_node
from dragonlite.runtime.update import SavedRule, SavedWeight

_NodeDef = graph_pb2.NodeDef

#: What a function returns, by the number of `GraphDef.Returns`.
RETURNS = (None, Tensor, list)


class NodeReader:
    """Rebuilds the nodes of a GraphDef. Their leaves have no values yet."""

    def __init__(self, graph: Message, version: int):
        self._version = version
        self.sizes = SizeReader(graph.sizes)
        self._origins = [
            Origin(**{field.name: value for field, value in origin.ListFields()})
            for origin in graph.origins
        ]
        self._requirements = [self._requirement(saved) for saved in graph.requirements]
        self.nodes = self._nodes(graph.nodes, in_loop=False)

    def _origin(self, saved: Message) -> Origin | None:
        return entry(self._origins, saved.origin, "origin") if saved.HasField("origin") else None

    def _requirement(self, saved: Message) -> Requirement:
        values = (read_attribute(detail, self.sizes) for detail in saved.details)
        details = tuple(as_type(x, Shape if isinstance(x, tuple) else Dim) for x in values)
        # `format` can do far more than fill in plain braces.
        braces = re.findall(r"\{\{|\}\}|\{\}|[{}]", saved.message)
        if {"{", "}"} & set(braces) or braces.count("{}") > len(details):
            raise FormatError("the wording of a requirement does not fit its details")
        fix = saved.fix if saved.HasField("fix") else None
        slack = self.sizes.dim(saved.slack)
        return Requirement(slack, saved.exact, saved.message, details, fix, self._origin(saved))

    def _nodes(self, saved_nodes: Sequence[Message], in_loop: bool) -> list[Tensor]:
        nodes: list[Tensor] = []
        for saved in saved_nodes:
            migrate(saved, self._version)
            origin = self._origin(saved)
            try:
                with origin_scope(origin):
                    inputs = [entry(nodes, number, "node") for number in saved.inputs]
                    node = self._computed(saved, inputs, in_loop) if saved.op else None
                    nodes.append(self._leaf(saved) if node is None else node)
            except (Error, ArithmeticError, LookupError, ValueError) as error:
                problem = error.message if isinstance(error, Error) else "its settings are wrong"
                place = f"node {len(nodes)} ({saved.op or 'a leaf'})"
                raise FormatError(f"{place} is not valid: {problem}", origin=origin) from None
        return nodes

    def _spec(self, saved: Message) -> Spec:
        shape = tuple(self.sizes.dim(dim) for dim in saved.shape)
        with collect_requirements():  # it is bound to an array's, which cannot be negative
            check_shape(shape)
        return Spec(shape, stored_dtype(saved.dtype))

    def _leaf(self, saved: Message) -> Tensor:
        spec = self._spec(saved.spec)
        return Tensor.leaf(spec.shape, spec.dtype)

    def _computed(self, saved: Message, inputs: list[Tensor], in_loop: bool) -> Tensor:
        kind = SAVED_OPERATORS.get(saved.op)
        if kind is None:
            raise FormatError("this release has no such operator, though a later one may")
        if in_loop and issubclass(kind, Scan | HostOp):
            raise FormatError("it cannot be inside a scan")
        if kind is Scan:
            op = self._scan(saved.scan, len(inputs))
        else:
            op = as_type(read_attributes(saved.attributes, self.sizes), kind)
        node = validated_node(op, inputs)
        if isinstance(op, HostOp):  # its shape rule made new symbols, but its users have the saved
            spec = self._spec(saved.spec)
            fixed = [[None if isinstance(d, Size) else d for d in x.shape] for x in (spec, node)]
            if spec.dtype != node.dtype or fixed[0] != fixed[1]:
                raise FormatError(f"its result has shape {node.shape}, not {spec.shape}")
            node.spec, node.requirements = spec, ()
        stated = (entry(self._requirements, number, "requirement") for number in saved.requirements)
        node.requirements = (*stated, *node.requirements)
        return node

    def _scan(self, body: Message, inputs: int) -> Scan:
        nodes = self._nodes(body.nodes, in_loop=True)
        states = body.sequences + len(body.next_states)
        leaves = [x.op is None for x in nodes]
        if states > inputs or leaves != [True] * inputs + [False] * (len(nodes) - inputs):
            raise FormatError("its body does not start with a leaf for each input")
        return Scan(
            tuple(nodes[: body.sequences]),
            tuple(nodes[body.sequences : states]),
            tuple(nodes[states:inputs]),
            tuple(entry(nodes, number, "node") for number in body.next_states),
            tuple(entry(nodes, number, "node") for number in body.recorded),
            body.reverse,
        )


class SavedFunction:
    """The contents of a saved function: its definition, its values and its updater's state."""

    def __init__(self, archive: Archive):
        self._graph = graph = archive.message
        reader = NodeReader(graph, archive.version)
        self._nodes = reader.nodes
        self._storages = [Storage.of(array) for array in archive.values]
        self._give_values()
        self.returns = entry(RETURNS, abs(graph.returns), "kind of result")
        inputs, outputs = self._tensors(graph.inputs), self._tensors(graph.outputs)
        if inputs != [x for x in self._nodes if not (x.op or x.storage)]:
            raise FormatError("its inputs are not the leaves that have no value")
        if self.returns is Tensor and len(outputs) != 1:
            raise FormatError(f"it returns one array, but has {len(outputs)} outputs")
        updates = {self._variable(x.variable): self._tensor(x.value) for x in graph.updates}
        costs = self._tensors(graph.updater.costs)
        mode = Mode(precision=chosen_precision())
        names = list(graph.input_names), list(graph.output_names)
        for own, tensors in zip(names, (inputs, outputs), strict=True):
            if own and not len(own) == len(set(own)) == len(tensors):
                raise FormatError(f"it has the names {own} for {len(tensors)} tensors")
        self.definition = Definition(inputs, outputs, {}, updates, mode, costs, *names)

        updater = graph.updater
        self.pairs = [self._pair(saved) for saved in updater.weights]
        self.rule = None
        if graph.HasField("updater"):
            weights = [
                SavedWeight(x.lr_mult, x.decay_mult, [self._storage(n) for n in x.history])
                for x in updater.weights
            ]
            settings = read_attributes(updater.settings, reader.sizes)
            self.rule = SavedRule(updater.kind, settings, updater.iteration, weights)

    def _storage(self, number: int) -> Storage:
        return entry(self._storages, number, "tensor")

    def _give_values(self) -> None:
        for saved, x in zip(self._graph.nodes, self._nodes, strict=True):
            if x.op is not None or not saved.HasField("tensor"):
                continue
            storage = self._storage(saved.tensor)
            pairs = zip(x.shape, storage.shape, strict=False)
            fits = all(isinstance(dim, Size) or dim == size for dim, size in pairs)
            if not fits or (x.ndim, x.dtype) != (len(storage.shape), storage.dtype):
                raise FormatError(f"tensor {saved.tensor} does not fit its leaf, {x!r}")
            if saved.role == _NodeDef.RANDOM_STREAM:
                count_as_stream(storage)
            x.storage, x.trainable = storage, saved.role != _NodeDef.STATISTIC
            x.is_variable = saved.role in (_NodeDef.VARIABLE, _NodeDef.STATISTIC)

    def _tensor(self, number: int) -> Tensor:
        x = entry(self._nodes, number, "node")
        if isinstance(x.spec, Bundle):
            raise FormatError(f"node {number} is not a tensor")
        return x

    def _tensors(self, numbers: Sequence[int]) -> list[Tensor]:
        return [self._tensor(number) for number in numbers]

    def _variable(self, number: int) -> Tensor:
        x = self._tensor(number)
        if x.storage is None:
            raise FormatError(f"node {number} is updated, but holds no value")
        return x

    def _pair(self, saved: Message) -> tuple[Tensor, Tensor]:
        weight, gradient = self._variable(saved.weight), self._tensor(saved.gradient)
        if not is_float(weight.dtype):
            raise FormatError(f"node {saved.weight} is trained, but is {weight.dtype}")
        return weight, Identity()(gradient)  # a node of its own, to carry the name and the value

    def join(self, workspace: Workspace) -> None:
        """Give the leaves their saved names, and the gradients theirs."""
        for saved, x in zip(self._graph.nodes, self._nodes, strict=True):
            x.workspace = workspace
            if saved.name:
                x.name = workspace.add(x, saved.name)
        for weight, gradient in self.pairs:
            gradient.workspace = workspace
            if weight.name:
                gradient.name = workspace.add(gradient, f"{weight.name}_grad")
