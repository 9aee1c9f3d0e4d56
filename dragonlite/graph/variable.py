"""What a user's tensor has beyond its node: a name, a value, a workspace, settings for training."""

from __future__ import annotations

import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

from dragonlite.base.attributes import NoSuchSetting
from dragonlite.core.dtypes import FLOAT32, DType
from dragonlite.core.revisions import revisions
from dragonlite.core.sizes import Shape
from dragonlite.core.storage import Storage
from dragonlite.errors import DTypeError, GraphError
from dragonlite.graph.defaults import get_default_workspace
from dragonlite.graph.node import Node
from dragonlite.graph.op import Spec
from dragonlite.graph.scopes import Mode

if TYPE_CHECKING:
    from dragonlite.graph.fillers import Filler
    from dragonlite.graph.tensor import Tensor
    from dragonlite.graph.workspace import Workspace


@dataclass(slots=True)
class Variable:
    """The user's side of one tensor. `VariableNode` shows each field as an attribute."""

    stated_name: str = ""
    #: What a computed tensor with no stated name is called, once someone has asked.
    automatic_name: str = ""
    #: How errors refer to a tensor that has no name.
    description: str = ""
    storage: Storage | None = None
    #: While it has no shape: what is to give it its value once an operator has sized it.
    filler: Filler | None = None
    #: Weak for a workspace that has an owner.
    workspace: Workspace | weakref.ref[Workspace] | None = None
    #: The dtype that a tensor declared with no shape will have.
    declared_dtype: DType = FLOAT32
    #: False while `declared_dtype` is only the default.
    states_dtype: bool = False
    #: Whether it can be a model's state, as a constant or a random counter cannot.
    is_variable: bool = False
    #: False for a variable that no gradient should change, such as a running statistic.
    trainable: bool = True
    lr_mult: float | None = None
    #: For a result of a `Call`: what stands for it in a mode now, or None if it still does.
    remake: Callable[[Mode], Tensor | None] | None = None
    #: For a cost: its named gradients. Their workspace keeps them alive. The cost must not, since
    #: they are computed from it, and that would be a cycle.
    gradients: tuple[weakref.ref[Any], ...] = ()
    #: For a result of `grad`: the cost, and the tensor that it is the gradient for.
    gradient_of: tuple[Tensor, Tensor] | None = None
    #: For a result of `grad`: a tensor that differentiates afresh, if the cost's graph changes.
    deferred_form: Tensor | None = None
    #: What must live for as long as it does, to fill in a value that a pass has dropped.
    owner: object = None


# Most nodes have no variable of their own. They read this one, which is never written.
_NO_VARIABLE = Variable()


def _forwarded(field: str) -> Any:
    """A property for a field of the node's variable.

    Its getter runs no Python code, since a pass reads the storage of every weight.
    """

    def assign(node: VariableNode, value: object) -> None:
        setattr(node._own_variable(), field, value)

    return property(operator.attrgetter(f"_variable.{field}"), assign)


class VariableNode(Node):
    """A node that gets a `Variable` when one of that variable's fields is first assigned."""

    _variable: Variable = _NO_VARIABLE

    stated_name: str = _forwarded("stated_name")
    filler: Filler | None = _forwarded("filler")
    description: str = _forwarded("description")
    storage: Storage | None = _forwarded("storage")
    declared_dtype: DType = _forwarded("declared_dtype")
    states_dtype: bool = _forwarded("states_dtype")
    is_variable: bool = _forwarded("is_variable")
    trainable: bool = _forwarded("trainable")
    remake: Callable[[Mode], Tensor | None] | None = _forwarded("remake")
    gradient_of: tuple[Tensor, Tensor] | None = _forwarded("gradient_of")
    deferred_form: Tensor | None = _forwarded("deferred_form")
    owner: object = _forwarded("owner")

    requires_grad = NoSuchSetting("to freeze a variable, set lr_mult = 0")
    decay_mult = NoSuchSetting("give decay_mult to the updater's append")
    data = NoSuchSetting("use get_value() and set_value()")
    value = NoSuchSetting("use get_value() and set_value()")
    grad = NoSuchSetting("dragonlite.grad(cost, x) gives a gradient, which nothing accumulates")

    @property
    def name(self) -> str:
        """The tensor's name. A computed one with no name gets one now, and joins its workspace."""
        variable = self._variable
        if variable.stated_name or variable.automatic_name or self.op is None:
            return variable.stated_name or variable.automatic_name
        workspace = self.workspace or get_default_workspace()
        name = workspace.add(cast("Tensor", self), "Tensor", ":0")
        self._own_variable().automatic_name, self.workspace = name, workspace
        return name

    @name.setter
    def name(self, name: str) -> None:
        self.stated_name = name

    def _own_variable(self) -> Variable:
        if self._variable is _NO_VARIABLE:
            self._variable = Variable()
        return self._variable

    @classmethod
    def leaf(cls, shape: Shape, dtype: DType, storage: Storage | None = None) -> Self:
        """An anonymous leaf that is in no workspace."""
        node = cls.node(None, (), Spec(shape, dtype))
        if storage is not None:
            node.storage = storage
        return node

    @property
    def workspace(self) -> Workspace | None:
        """The tensor's own workspace, or else that of its first input that has one."""
        stack, seen = [self], set()
        while stack:
            node = stack.pop()
            held = node._variable.workspace
            workspace = held() if isinstance(held, weakref.ref) else held
            if workspace is not None:
                return workspace
            seen.add(node)
            stack += (x for x in reversed(node.inputs) if x not in seen)
        return None

    @workspace.setter
    def workspace(self, workspace: Workspace | None) -> None:
        self._own_variable().workspace = workspace and workspace._reference()

    @property
    def gradients(self) -> tuple[Self, ...]:
        """The named gradients of this cost, which a function computes whenever it returns it."""
        alive = (reference() for reference in self._variable.gradients)
        return tuple(gradient for gradient in alive if gradient is not None)

    @gradients.setter
    def gradients(self, gradients: Iterable[Self]) -> None:
        self._own_variable().gradients = tuple(map(weakref.ref, gradients))

    @property
    def lr_mult(self) -> float | None:
        """Its learning rate's multiplier. If set, it overrides an updater's or a prototxt's."""
        return self._variable.lr_mult

    @lr_mult.setter
    def lr_mult(self, value: float | None) -> None:
        self._own_variable().lr_mult = None if value is None else float(value)
        revisions.advance()

    @property
    def label(self) -> str:
        """How an error refers to this tensor."""
        if self.stated_name:
            return f"tensor {self.stated_name!r}"
        return self._with_origin(self.description) if self.description else super().label

    def __deepcopy__(self, memo: object) -> Self:
        """A leaf with a copy of the value, and a name of its own in the same workspace."""
        if self.op is not None:
            raise GraphError(
                f"{self.label} is computed, so it cannot be copied",
                fix="copy the variables or the model, and build the graph again",
            )
        twin = self.node(None, (), self.spec)
        vars(twin).update(vars(self), serial=twin.serial)
        storage = self.storage and Storage.of(self.storage.read())
        twin._variable = dataclasses.replace(self._variable, storage=storage, gradients=())
        if self.name and (workspace := self.workspace):
            twin.name = workspace.add(cast("Tensor", twin), self.name)
        return twin

    def __reduce__(self) -> NoReturn:
        # In another process, its serial number and its symbols would mean something else.
        raise DTypeError(
            f"{self.label} cannot be pickled",
            fix="pickle arrays from get_value(), or save with train.SaveManager or function.save",
        )
