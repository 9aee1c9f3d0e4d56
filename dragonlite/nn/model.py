"""`Model`: what a Caffe net, one of its layers and a scripted model have in common."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dragonlite.core.dtypes import is_float
from dragonlite.core.memory import Array
from dragonlite.core.revisions import revisions
from dragonlite.errors import GraphError
from dragonlite.graph.scopes import Device, current_device

# A net that only runs builds no graph, so that is imported where it is used.
if TYPE_CHECKING:
    from dragonlite.base.files import StrPath
    from dragonlite.graph.tensor import Tensor
    from dragonlite.nn.hooked import Attachment


class Prediction(NamedTuple):
    """A model's scores for a batch, and what their axes mean."""

    scores: Tensor
    #: The model's own loss, if it has one.
    loss: Tensor | None = None
    class_axis: int = -1
    #: The axis of the time steps, counted without the class axis.
    time_axis: int = 1
    ignore_label: int | None = None


class Training(NamedTuple):
    """A model's own training settings for one variable, such as a prototxt's multipliers."""

    gradient: Tensor | None = None
    lr_mult: float = 1
    decay_mult: float = 1


class Entry(NamedTuple):
    """Where the value of one key of a `state_dict` lies."""

    #: None for a count that PyTorch keeps and we need not. It reads as 0.
    variable: Tensor | None
    #: For a part of a vector: where it starts, and its shape.
    part: tuple[int, tuple[int, ...]] | None = None


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Model:
    """Variables, child models, and a graph over them.

    A subclass declares its variables and children as attributes in `__init__`, also in lists and
    dicts, and overrides `build`. Calling the model adds its graph to the caller's.
    """

    # Nets and Python layers take any attribute from their users, so the machinery is private.
    _hooks: tuple[Attachment, ...] = ()
    _frozen_statistics: bool | None = None
    _probes: list[Tensor] | None = None

    def build(self, *inputs: Any, **options: Any) -> Any:
        """The outputs for these inputs. It may run more than once, so it declares no variable."""
        raise GraphError(f"{type(self).__name__} has no build method", fix="define build(self, x)")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        from dragonlite.nn.calling import called

        return called(self, inputs, options)

    def children(self) -> dict[str, Model]:
        """The models directly inside this one, by name."""
        return self._children()

    def state(self) -> dict[str, Tensor]:
        """Its variables and running statistics, and its children's, by name. Each comes once."""
        return state_of(self)

    def parameters(self) -> dict[str, Tensor]:
        """The part of the state that gradients train."""
        return parameters_of(self)

    def state_dict(self) -> dict[str, Array]:
        """A copy of its state by path, with PyTorch's keys and layouts."""
        from dragonlite.nn import state_dicts

        return state_dicts.state_dict(self)

    def load_state_dict(self, values: Mapping[str, Any], strict: bool = True) -> Mismatch:
        """Take the values of a `state_dict`, all or none.

        Without `strict`, keys may be missing or unexpected; the result lists those.
        """
        from dragonlite.nn import state_dicts

        return state_dicts.load_state_dict(self, values, strict, "the state")

    def save_weights(self, path: StrPath) -> None:
        """Write its `state_dict` as a safetensors file."""
        from dragonlite.nn import safetensors_files

        safetensors_files.write_weights(path, self.state_dict())

    def load_weights(self, path: StrPath, strict: bool = True) -> Mismatch:
        """`load_state_dict` from a safetensors file."""
        from dragonlite.nn import safetensors_files, state_dicts

        values = safetensors_files.read_weights(path)
        return state_dicts.load_state_dict(self, values, strict, repr(os.fspath(path)))

    def __str__(self) -> str:
        parts = descendants(self)
        return "\n".join(f"  {path[:-1]}: {x._kind()}" if path else x._kind() for path, x in parts)

    def _kind(self) -> str:
        return type(self).__name__

    def _device(self) -> Device | None:
        """The device to run the model on, or None to leave that to its tensors."""
        return current_device()

    def _predict(self, inputs: Sequence[Tensor], labels: Tensor) -> Prediction:
        from dragonlite.graph.deferred import tensors_in

        outputs = tensors_in(self(*inputs))
        if not outputs:
            message = f"{type(self).__name__} gave no tensor"
            raise GraphError(message, fix="return the scores from build")
        return Prediction(outputs[0])

    def _build(self, *inputs: Any, **options: Any) -> Any:
        from dragonlite.nn.calling import users_build

        return users_build(self, inputs, options)

    def _children(self) -> dict[str, Model]:
        return {name: x for name, x in _attributes(self) if isinstance(x, Model)}

    def _own_state(self) -> dict[str, Tensor]:
        """The variables that it holds directly, by their local names, such as "weight"."""
        from dragonlite.graph.tensor import Tensor
        from dragonlite.graph.workspace import is_state

        tensors = ((name, x) for name, x in _attributes(self) if isinstance(x, Tensor))
        return {name: x for name, x in tensors if is_state(x) or x.filler}

    def _entries(self) -> dict[str, Entry]:
        """The entries of a `state_dict` for the variables that it holds directly."""
        return {name.replace("/", "."): Entry(x) for name, x in self._own_state().items()}

    def _key_of(self, child: str) -> str:
        """What one of `children` is called in a `state_dict`."""
        return child.replace("/", ".")

    def _own_training(self) -> dict[Tensor, Training]:
        return dict.fromkeys(self._own_state().values(), Training())

    def _redraw_matrices(self, draw: Callable[[tuple[int, ...]], Array]) -> None:
        """Give each of its own learnable matrices and filters the value `draw(shape)`."""
        for x, training in self._own_training().items():
            if is_learning(x, training) and x.storage and len(x.storage.shape) >= 2:
                x.set_value(draw(x.storage.shape))

    def _lacks_statistics(self) -> bool:
        """Whether it is a batch normalisation whose stored statistics cannot be used yet."""
        return False

    def _freeze_statistics(self, frozen: bool) -> None:
        self._frozen_statistics = frozen
        revisions.advance()

    def _graph_settings(self) -> Hashable:
        """What its own part of a graph is built from, besides its inputs."""
        return self._hooks, self._frozen_statistics

    def _call_settings(self) -> Hashable:
        # A backward hook differentiates the call as a whole, so any change inside it counts.
        whole = any(hook.moment == "backward" for hook in self._hooks)
        return revisions.latest if whole else self._graph_settings()


def _attributes(model: Model) -> Iterator[tuple[str, object]]:
    """Each attribute of `model` with its path. Lists, tuples and dicts yield their items."""
    stack: list[tuple[str, object]] = list(vars(model).items())[::-1]
    opened = set()
    while stack:
        name, value = stack.pop()
        if not isinstance(value, list | tuple | Mapping):
            yield name, value
        elif id(value) not in opened:
            opened.add(id(value))
            items = enumerate(value) if isinstance(value, Sequence) else value.items()
            stack += [(f"{name}/{key}", item) for key, item in items][::-1]


def _is_parameter(x: Tensor) -> bool:
    dtype = x.storage.dtype if x.storage else x.declared_dtype
    return x.trainable and bool(x.storage or x.filler) and is_float(dtype)


def is_learning(x: Tensor, training: Training) -> bool:
    """Whether `x` is a parameter that is not frozen."""
    return _is_parameter(x) and (training.lr_mult if x.lr_mult is None else x.lr_mult) != 0


def descendants(model: Model) -> Iterator[tuple[str, Model]]:
    """`model` and all inside it, parents first and each once, with its path."""
    stack, seen = [("", model)], set()
    while stack:
        path, model = stack.pop()
        if id(model) not in seen:
            seen.add(id(model))
            yield path, model
            stack += [(f"{path}{name}/", x) for name, x in model._children().items()][::-1]


def state_of(model: Model) -> dict[str, Tensor]:
    """The variables of `model` and its children, by name; an anonymous one by its path."""
    names: dict[Tensor, str] = {}
    taken = set()
    for path, part in descendants(model):
        for local, x in part._own_state().items():
            if x not in names:  # two workspaces can use one name
                names[x] = x.name if x.name and x.name not in taken else path + local
                taken.add(names[x])
    return {name: x for x, name in names.items()}


def parameters_of(model: Model) -> dict[str, Tensor]:
    return {name: x for name, x in state_of(model).items() if _is_parameter(x)}


def paths_of(model: Model) -> dict[str, Tensor]:
    """The state by path, such as "conv1/weight", which other models in a workspace cannot change.

    A shared variable comes once for each user.
    """
    parts = descendants(model)
    return {path + local: x for path, part in parts for local, x in part._own_state().items()}


def training_of(model: Model) -> dict[Tensor, Training]:
    """The training settings of each parameter of `model` and its children."""
    pairs = (pair for _, part in descendants(model) for pair in part._own_training().items())
    return {x: training for x, training in pairs if _is_parameter(x)}


def callables_of(model: Model) -> list[object]:
    """The models and the functions that it and its parts hold."""
    return [x for _, part in descendants(model) for _, x in _attributes(part) if callable(x)]


def unfilled_of(model: Model) -> list[str]:
    """The paths of the variables in public attributes that have no value, and so are no state."""
    from dragonlite.graph.tensor import Tensor

    return [
        path + name
        for path, part in descendants(model)
        for name, x in _attributes(part)
        if isinstance(x, Tensor) and x.is_variable and x.storage is None and name[0] != "_"
    ]
