"""The node of a graph, which is all that the compiler sees of a tensor."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, Self, cast

from dragonlite.core.dtypes import DType
from dragonlite.core.sizes import Dim, Shape, product
from dragonlite.errors import Error, GraphError, Origin
from dragonlite.graph.op import Op, Spec, Symbolic
from dragonlite.graph.requirements import Requirement, collect_requirements
from dragonlite.graph.scopes import Device, current_device, current_origin

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor

_serials = itertools.count()


class Node(Symbolic):
    """An operator applied to inputs, or a leaf if `op` is None. Nodes compare by identity.

    Apart from its inputs, a node holds only plain values. What a user attaches to a tensor, such
    as a name or a value, is in a `Variable`, which no new node inherits. So a graph that is rebuilt
    on leaves of its own, as the compiler's is, keeps nothing of the user's alive.
    """

    op: Op | None
    inputs: tuple[Self, ...]
    #: None until the rank and dtype are known.
    spec: Spec | None
    #: Rises with the time of creation, so sorting by it puts inputs before their users.
    serial: int
    origin: Origin | None
    #: The device of the scope in which the node was made, or else that of an input.
    device: Device | None
    #: The conditions on symbolic sizes that are to be checked when the sizes are bound.
    requirements: tuple[Requirement, ...] = ()

    def _link(self, op: Op | None, inputs: tuple[Self, ...], spec: Spec | None) -> None:
        self.op, self.inputs, self.spec = op, inputs, spec
        self.serial = next(_serials)
        self.origin = current_origin()
        self.device = current_device()
        for x in inputs:
            self.device = self.device or x.device

    @classmethod
    def node(cls, op: Op | None, inputs: tuple[Self, ...], spec: Spec | None) -> Self:
        """A node with the given spec, which the operator's shape rule does not check."""
        node = cls.__new__(cls)
        node._link(op, inputs, spec)
        return node

    @classmethod
    def apply(cls, op: Op, *inputs: Any) -> Self:
        """The result of `op`, whose shape rule checks the inputs."""
        try:
            with collect_requirements() as requirements:
                node = cls.node(op, inputs, op.infer(*inputs))
        except Error as error:
            error.origin = error.origin or current_origin()
            raise
        if requirements:
            node.requirements = tuple(requirements)
        return node

    def _known(self) -> Spec:
        if self.spec is None:
            raise GraphError(
                f"the shape of {self.label} is not known until a function is called",
                origin=current_origin(),
                fix="declare the inputs' shapes; None stands for a size that varies",
            )
        return self.spec

    @property
    def shape(self) -> Shape:
        return (self.spec or self._known()).shape

    @property
    def dtype(self) -> DType:
        return (self.spec or self._known()).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def flops(self) -> Dim:
        """The arithmetic that this node stands for, whichever kernel runs it."""
        return self.op.flops(cast("Tensor", self)) if self.op else 0

    @property
    def label(self) -> str:
        """How an error refers to this node."""
        return self._with_origin("the tensor") if str(self.origin or "") else "a tensor"

    def _with_origin(self, noun: str) -> str:
        return f"{noun} made at {self.origin}" if str(self.origin or "") else noun
