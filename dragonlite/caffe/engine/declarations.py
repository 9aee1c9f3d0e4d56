"""What a layer declares when it is first built, and a record of that for the cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from dragonlite.caffe.engine.fillers import Start
from dragonlite.caffe.engine.parameters import Parameter, ParameterTable
from dragonlite.caffe.engine.registry import LayerType
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.graph.seeds import new_stream
from dragonlite.runtime.operations import Held, Holder

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor


class Declared(NamedTuple):
    """`Declarations` as plain data."""

    #: For each parameter: its shape, its filler, and whether it has a gradient.
    parameters: list[tuple[tuple[int, ...], Start, bool]]
    stream: bool
    constant: Array | None
    carried: int
    #: The numbers of the parameters that a forward pass changes.
    updated: list[int]


class SetUp(NamedTuple):
    """The result of setting up a built-in layer. With it, a later net need not build the layer."""

    bottoms: list[tuple[int, ...]]
    kind: LayerType
    tops: list[tuple[int, ...]]
    declared: Declared


class Declarations:
    """A layer's parameters and state. Its first build declares them; later ones reuse them."""

    def __init__(self, table: ParameterTable):
        self.table = table
        self.parameters: list[Parameter] = []
        self.shapes: list[tuple[int, ...]] = []
        self.stream: Storage | None = None
        self.constant: Storage | None = None
        self.carried: list[Storage] = []
        #: The parameters that a forward pass changes.
        self.updated: list[Parameter] = []
        #: The leaves for the stream and the constant, once a graph has needed them.
        self.leaves: dict[Storage, Tensor] = {}
        self._starts: list[tuple[tuple[int, ...], Start, bool]] = []

    def add(self, spec: LayerSpec, shape: tuple[int, ...], start: Start, gradient: bool) -> None:
        index = len(self.parameters)
        self.parameters.append(self.table.declare(spec, index, shape, start, gradient))
        self.shapes.append(shape)
        self._starts.append((shape, start, gradient))

    @property
    def state(self) -> list[Holder]:
        """The variables that a forward pass changes."""
        return [*self.updated, *(Held(x) for x in (self.stream, *self.carried) if x)]

    def record(self) -> Declared:
        constant = self.constant.read() if self.constant else None
        updated = [self.parameters.index(parameter) for parameter in self.updated]
        return Declared(self._starts, bool(self.stream), constant, len(self.carried), updated)

    def repeat(self, spec: LayerSpec, record: Declared) -> None:
        """Declare again all that `record` lists, without building the layer."""
        for parameter in record.parameters:
            self.add(spec, *parameter)
        self.stream = new_stream() if record.stream else None
        self.constant = None if record.constant is None else Storage.of(record.constant)
        self.carried = [Storage((0,)) for _ in range(record.carried)]
        self.updated = [self.parameters[index] for index in record.updated]
