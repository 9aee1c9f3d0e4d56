"""A net's learnable blobs: their names, multipliers and sharing."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.formats.definition import LayerSpec
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.workspace import Workspace
from dragonlite.proto import Message, caffe_pb2


@dataclass(eq=False)
class Parameter:
    """One set of weights, however many layers share it."""

    blob: Blob
    tensor: Tensor
    gradient: Tensor
    #: False for state that a layer keeps up itself, such as running statistics.
    differentiable: bool
    #: The multipliers that a `param` block has stated.
    stated: dict[str, float] = field(default_factory=dict)

    @property
    def lr_mult(self) -> float:
        """As the prototxt has it. `tensor.lr_mult`, if set, overrides it."""
        return self.stated.get("lr_mult", 1.0) if self.differentiable else 0.0

    @property
    def decay_mult(self) -> float:
        return self.stated.get("decay_mult", 1.0)

    def share(self, storage: Storage) -> None:
        self.blob.data_storage = self.tensor.storage = storage


def param_spec(spec: LayerSpec, index: int) -> Message:
    blocks = spec.proto.param
    return blocks[index] if index < len(blocks) else caffe_pb2.ParamSpec()


class ParameterTable:
    """In the order of their first use, which is that of a solver's history."""

    def __init__(self, workspace: Workspace, shared: Sequence[Parameter] = ()):
        """The parameters take the storages of `shared`, those of a net with the same layers."""
        self._given = shared
        # Weak, since a blob's tensor in the workspace leads back here, by way of its layer.
        self._workspace: Workspace = weakref.proxy(workspace)
        self.all: list[Parameter] = []
        self._shared: dict[str, Parameter] = {}

    def declare(
        self,
        spec: LayerSpec,
        index: int,
        shape: tuple[int, ...],
        values: Callable[[], Array],
        differentiable: bool,
    ) -> Parameter:
        """The parameter that a layer asks for. `values` is not called if it is a shared one."""
        blob = Blob()
        blob.reshape(*shape)
        if not self._given and param_spec(spec, index).name not in self._shared:
            blob.data_storage.write(values())
        return self.adopt(spec, index, blob, differentiable)

    def adopt(
        self, spec: LayerSpec, index: int, blob: Blob, differentiable: bool = True
    ) -> Parameter:
        """Make `blob` a parameter, unless the layer shares an earlier one."""
        block = param_spec(spec, index)
        parameter = self._shared.get(block.name)
        if parameter is None:
            parameter = self._new(f"{spec.proto.name}/param:{index}", blob, differentiable)
            if block.name:
                self._shared[block.name] = parameter
        else:
            _check_shared_shape(spec, index, blob.shape, parameter.blob.shape)
        for name in ("lr_mult", "decay_mult"):
            value = getattr(block, name)
            if block.HasField(name) and parameter.stated.setdefault(name, value) != value:
                message = f"shared parameter {block.name!r} has {name} {value:g} here"
                fix = f"make it {parameter.stated[name]:g}, as where it is first used"
                raise spec.error(message, "param", index, fix)
        return parameter

    def _new(self, name: str, blob: Blob, differentiable: bool) -> Parameter:
        blob.name = name
        if self._given:
            blob.data_storage = self._given[len(self.all)].blob.data_storage
        with self._workspace.as_default():
            tensor = Tensor(name, blob.shape)
            gradient = Tensor(f"{name}_grad" if differentiable else None, blob.shape)
        tensor.storage, gradient.storage = blob.data_storage, blob.diff_storage
        tensor.trainable, blob.find_tensor = differentiable, lambda: tensor
        self.all.append(Parameter(blob, tensor, gradient, differentiable))
        return self.all[-1]


def _check_shared_shape(
    spec: LayerSpec, index: int, shape: tuple[int, ...], owned: tuple[int, ...]
) -> None:
    block = param_spec(spec, index)
    same_count = math.prod(shape) == math.prod(owned)
    if shape != owned and not (same_count and block.share_mode == block.PERMISSIVE):
        raise spec.error(
            f"shared parameter {block.name!r} has shape {owned}, but this layer needs {shape}",
            "param",
            index,
            "set share_mode: PERMISSIVE" if same_count else "give it a name of its own",
        )
