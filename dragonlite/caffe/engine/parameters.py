"""A net's learnable blobs: their names, multipliers and sharing."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.fillers import Start
from dragonlite.caffe.engine.naming import Naming
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.core.memory import Array
from dragonlite.core.revisions import revisions
from dragonlite.core.storage import Storage
from dragonlite.errors import Origin, blaming

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor
    from dragonlite.graph.workspace import Workspace


class _Tensors:
    """A parameter's tensor and its gradient's. Most nets that only run never need them."""

    def __init__(self, blob: Blob, differentiable: bool, naming: Naming):
        self.data, self._diff = blob.data_storage, blob.diff_storage
        self._name, self._shape, self._differentiable = blob.name, blob.shape, differentiable
        self.made: tuple[Tensor, Tensor] | None = None
        # Weak, since a blob's tensor in the workspace leads back here, by way of its layer.
        self._naming = weakref.ref(naming)
        naming.declare(self._declare)

    def _declare(self, workspace: Workspace) -> None:
        from dragonlite.graph.tensor import Tensor

        with workspace.as_default():
            tensor = Tensor(self._name, self._shape)
            gradient = Tensor(f"{self._name}_grad" if self._differentiable else None, self._shape)
        tensor.storage, gradient.storage = self.data, self._diff
        tensor.trainable, self.made = self._differentiable, (tensor, gradient)

    def both(self) -> tuple[Tensor, Tensor]:
        if self.made is None:
            naming = self._naming()
            workspace = (naming or Naming()).workspace
            if naming is None:  # the blob has outlived its net
                self._declare(workspace)
        assert self.made
        return self.made

    def tensor(self) -> Tensor:
        return self.both()[0]


class Parameter:
    """One set of weights, however many layers share it."""

    def __init__(self, blob: Blob, differentiable: bool, naming: Naming):
        self.blob, self.storage = blob, blob.data_storage
        #: False for state that a layer keeps up itself, such as running statistics.
        self.differentiable = differentiable
        #: The multipliers that a `param` block has stated.
        self.stated: dict[str, float] = {}
        #: Until the parameter has values: a function that draws them, and the origin for errors.
        self.unfilled: tuple[Callable[[], Array], Origin] | None = None
        self._tensors = _Tensors(blob, differentiable, naming)
        blob.find_tensor = self._tensors.tensor

    @property
    def tensor(self) -> Tensor:
        return self._tensors.tensor()

    @property
    def gradient(self) -> Tensor:
        return self._tensors.both()[1]

    @property
    def assigned_lr_mult(self) -> float | None:
        """What a script has set as `tensor.lr_mult`, which overrides the prototxt."""
        return self.tensor.lr_mult if self._tensors.made else None

    @property
    def lr_mult(self) -> float:
        """The prototxt's `lr_mult`; 0 for a parameter that has no gradient."""
        return self.stated.get("lr_mult", 1.0) if self.differentiable else 0.0

    @property
    def decay_mult(self) -> float:
        return self.stated.get("decay_mult", 1.0)

    def share(self, storage: Storage) -> None:
        """Use `storage`, another parameter's, in place of this one's own."""
        if storage is self.storage:
            return
        self.storage = self.blob.data_storage = self._tensors.data = storage
        if self._tensors.made:
            self.tensor.storage = storage
        revisions.advance()

    def fill(self) -> None:
        """Run the filler, unless the parameter has been loaded or filled already."""
        if self.unfilled:
            (values, origin), self.unfilled = self.unfilled, None
            with blaming(origin):
                self.storage.write(values())


class ParameterTable:
    """A net's parameters in the order of first use, which is that of a solver's history."""

    def __init__(self, naming: Naming, shared: Sequence[Parameter] = ()):
        """For a replica, `shared` are the original's parameters, whose storages it uses."""
        self._given, self._naming = shared, weakref.ref(naming)
        self.all: list[Parameter] = []
        self._shared: dict[str, Parameter] = {}

    def declare(
        self,
        spec: LayerSpec,
        index: int,
        shape: tuple[int, ...],
        start: Start,
        differentiable: bool,
    ) -> Parameter:
        """The parameter that a layer asks for. A new one waits for a call of its `fill`."""
        blob = Blob()
        blob.reshape(*shape)
        parameter = self.adopt(spec, index, blob, differentiable)
        if parameter.blob is blob and not self._given:
            parameter.unfilled = start.deferred(shape), spec.origin
        return parameter

    def adopt(
        self, spec: LayerSpec, index: int, blob: Blob, differentiable: bool = True
    ) -> Parameter:
        """Make `blob` a parameter, unless the layer shares an earlier one."""
        block = spec.header.block(index)
        parameter = self._shared.get(block.name)
        if parameter is None:
            parameter = self._new(f"{spec.header.name}/param:{index}", blob, differentiable)
            if block.name:
                self._shared[block.name] = parameter
        else:
            _check_shared_shape(spec, index, blob.shape, parameter.blob.shape)
        for name, value in block.multipliers.items():
            if parameter.stated.setdefault(name, value) != value:
                message = f"shared parameter {block.name!r} has {name} {value:g} here"
                fix = f"make it {parameter.stated[name]:g}, as where it is first used"
                raise spec.error(message, "param", index, fix)
        return parameter

    def _new(self, name: str, blob: Blob, differentiable: bool) -> Parameter:
        blob.name = name
        if self._given:
            blob.data_storage = self._given[len(self.all)].blob.data_storage
        naming = self._naming()
        assert naming
        self.all.append(Parameter(blob, differentiable, naming))
        return self.all[-1]


def _check_shared_shape(
    spec: LayerSpec, index: int, shape: tuple[int, ...], owned: tuple[int, ...]
) -> None:
    block = spec.header.block(index)
    same_count = math.prod(shape) == math.prod(owned)
    if shape != owned and not (same_count and block.permissive):
        raise spec.error(
            f"shared parameter {block.name!r} has shape {owned}, but this layer needs {shape}",
            "param",
            index,
            "set share_mode: PERMISSIVE" if same_count else "give it a name of its own",
        )
