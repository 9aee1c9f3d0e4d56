"""What the scheduler arranges: the layers of a net, or the pieces of a function's graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from dragonlite.core.sizes import Shape
from dragonlite.core.storage import Storage

if TYPE_CHECKING:
    from dragonlite.graph.requirements import Requirement
    from dragonlite.graph.tensor import Tensor

_NONE: MappingProxyType[Storage, Tensor] = MappingProxyType({})


class Holder(Protocol):
    """A variable, which stands for whichever storage it has at the time."""

    @property
    def storage(self) -> Storage | None: ...


class Held(NamedTuple):
    """A variable that keeps one storage for good."""

    storage: Storage


class Operation:
    """Reads some storages and writes others. It is a `HostCall` or a `GraphOperation`."""

    #: What it reads, with the name that errors give each.
    inputs: Mapping[Storage, str]
    outputs: Sequence[Storage]
    needs_backward = False
    #: The gradients of its outputs, from which its backward pass starts.
    seeds: Sequence[Storage] = ()
    #: The gradients of its parameters that its backward pass adds to.
    parameter_gradients: Sequence[Storage] = ()


def inputs_of(operations: Iterable[Operation]) -> dict[Storage, str]:
    """The storages that `operations` read before they have written them, with their names."""
    inputs: dict[Storage, str] = {}
    written: set[Storage] = set()
    for operation in operations:
        inputs |= {x: name for x, name in operation.inputs.items() if x not in written}
        written.update(operation.outputs)
    return inputs


class HostCall(Operation):
    """An operation that runs in Python, and so cuts the graph where it stands."""

    @property
    def movable(self) -> bool:
        """Whether it may run before earlier operations that it does not depend on."""
        return False

    def forward(self) -> None:
        """Fill the outputs."""

    def backward(self) -> None:
        """Set the inputs' gradients, and add to the parameters'."""


class Gradients(NamedTuple):
    """What the backward pass of one operation gives, by the storage that takes each."""

    #: These replace the storage's value.
    inputs: dict[Storage, Tensor]
    #: These are added to it.
    parameters: dict[Storage, Tensor]


class Trace:
    """An operation as a graph, on the tensors that it was given for its inputs."""

    outputs: Mapping[Storage, Tensor]
    #: The next value of each variable that it changes, such as a running statistic.
    updates: Mapping[Tensor, Tensor]
    requirements: Sequence[Requirement]
    #: Variables that something else changes between calls, so that nothing is prepared from them.
    trained: Collection[Tensor] = ()
    #: Variables whose shapes follow the inputs', by their storages.
    carried: Mapping[Storage, Tensor] = _NONE

    #: The holder of each of its variables. A variable that is left out is its own holder.
    holders: Mapping[Tensor, Holder] = MappingProxyType({})

    #: Whether it has a backward pass. The fields below are set only if it does.
    needs_backward = False

    #: The nodes of its forward pass.
    nodes: Sequence[Tensor] = ()
    #: The inputs and outputs that its backward pass reads from their storages, edits and all.
    visible: Mapping[Tensor, Storage] = MappingProxyType({})

    def gradients(self, seed: Callable[[Storage, Shape], Tensor]) -> Gradients:
        """`seed` gives the tensor for one of the operation's `seeds`."""
        return Gradients({}, {})


class GraphOperation(Operation):
    """An operation that is compiled, together with its neighbours."""

    #: The tensor that stands for an input, if it is built already. Others get one for their shape.
    declared: Mapping[Storage, Tensor] = _NONE

    #: The shapes that its inputs had as it was set up.
    usual_shapes: Mapping[Storage, tuple[int, ...]] = MappingProxyType({})
    #: Its cache key, which covers all but its `settings`; None if it cannot be cached.
    key: str | None = None

    @property
    def settings(self) -> Any:
        """A snapshot of what its traces depend on that may change, as data with a full `repr`."""

    @property
    def members(self) -> Sequence[object]:
        """The storages and variables that its traces may refer to. Only cached ones need them."""
        return ()

    def trace(
        self, values: Mapping[Storage, Tensor], state: Mapping[Tensor, Tensor], settings: Any
    ) -> Trace:
        """The operation's graph on the input tensors in `values`.

        `state` has the new value of each variable that earlier operations have updated.
        """
        raise NotImplementedError
