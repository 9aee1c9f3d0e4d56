"""What the compiler sees of a tensor: an operator, its inputs, a shape and a type."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

from dragonlite.core.dtypes import DType
from dragonlite.core.revisions import revisions
from dragonlite.core.sizes import Dim, Shape, product
from dragonlite.core.storage import Storage
from dragonlite.errors import DTypeError, Error, GraphError, Origin
from dragonlite.graph.op import Op, Spec, Symbolic
from dragonlite.graph.requirements import Requirement, collect_requirements
from dragonlite.graph.scopes import Device, Mode, current_device, current_origin

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor
    from dragonlite.graph.workspace import Workspace

_serials = itertools.count()


class Node(Symbolic):
    """A leaf if `op` is None. Nodes compare and hash by identity."""

    op: Op | None
    inputs: tuple[Self, ...]
    #: None until the rank and type are known.
    spec: Spec | None
    #: Rises with the time of creation, so sorting by it puts inputs before their users.
    serial: int
    origin: Origin | None
    device: Device | None
    workspace: Workspace | None
    name: str = ""
    #: How errors refer to a tensor that has no name.
    description: str = ""
    storage: Storage | None = None
    requirements: tuple[Requirement, ...] = ()
    #: For a result of a `Call`: what stands for it in a mode now, or None if it still does.
    remake: Callable[[Mode], Self | None] | None = None
    #: For a result of `grad`: a tensor that differentiates afresh, if the cost's graph changes.
    deferred_form: Self | None = None
    #: False for a variable that no gradient should change, such as a running statistic.
    trainable: bool = True
    #: Whether it can be a model's state, as a constant or a random counter cannot.
    is_variable: bool = False
    _lr_mult: float | None = None
    #: The named gradients of this cost, computed whenever a function returns it.
    gradients: tuple[Self, ...] = ()
    #: For a result of `grad`: the cost, and the tensor that it is the gradient for.
    gradient_of: tuple[Self, Self] | None = None

    def _link(self, op: Op | None, inputs: tuple[Self, ...], spec: Spec | None) -> None:
        self.op, self.inputs, self.spec = op, inputs, spec
        self.serial = next(_serials)
        self.origin = current_origin()
        self.device, self.workspace = current_device(), None
        for x in inputs:
            self.device = self.device or x.device
            self.workspace = self.workspace or x.workspace

    @classmethod
    def node(cls, op: Op | None, inputs: tuple[Self, ...], spec: Spec | None) -> Self:
        """A node with the given spec, unchecked."""
        node = cls.__new__(cls)
        node._link(op, inputs, spec)
        return node

    @classmethod
    def leaf(cls, shape: Shape, dtype: DType, storage: Storage | None = None) -> Self:
        node = cls.node(None, (), Spec(shape, dtype))
        node.storage = storage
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

    def __deepcopy__(self, memo: object) -> Any:
        """A leaf with a copy of the value, and a name of its own in the same workspace."""
        if self.op is not None:
            raise GraphError(
                f"{self.label} is computed, so it cannot be copied",
                fix="copy the variables or the model, and build the graph again",
            )
        twin: Any = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.serial, twin.gradients = next(_serials), ()
        twin.storage = self.storage and Storage.of(self.storage.read())
        if self.name and self.workspace:
            twin.name = self.workspace.add(twin, self.name)
        return twin

    def __reduce__(self) -> NoReturn:
        # In another process, its serial number and its symbols would mean something else.
        raise DTypeError(
            f"{self.label} cannot be pickled",
            fix="pickle arrays from get_value(), or save with train.SaveManager or function.save",
        )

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
    def lr_mult(self) -> float | None:
        """If set, it replaces the multiplier that an updater or a prototxt gave this variable."""
        return self._lr_mult

    @lr_mult.setter
    def lr_mult(self, value: float | None) -> None:
        self._lr_mult = None if value is None else float(value)
        revisions.advance()

    @property
    def label(self) -> str:
        """How an error refers to this tensor."""
        if self.name:
            return f"tensor {self.name!r}"
        place = f" made at {self.origin}" if self.origin and str(self.origin) else ""
        return (self.description or ("the tensor" if place else "a tensor")) + place
