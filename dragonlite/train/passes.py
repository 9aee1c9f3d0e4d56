"""Compiled passes of a model over a batch, kept on the model from one epoch to the next."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

from dragonlite.base.recent import Recent
from dragonlite.core.dtypes import INT64
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.errors import DTypeError, Error
from dragonlite.graph.scopes import (
    chooses_to_recompute,
    chosen_precision,
    device_scope,
    phase_scope,
)
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.model import Model, callables_of, state_of
from dragonlite.nn.updaters import Updater
from dragonlite.runtime.function import Function
from dragonlite.runtime.signature import Pattern, symbolic_shape

#: From tensors for a batch's inputs and labels, the function that takes their arrays.
Builder: TypeAlias = Callable[[list[Tensor]], Function]

# A criterion that is made anew for each epoch must not pile up plans.
_KEPT_PASSES, _KEPT_FUNCTIONS = 8, 64


class BatchFunction:
    """A model's compiled pass, for batches of any shape.

    The first axis is a symbol, and so is any other once it has been seen to vary. A model that
    needs a size as a number, as an unrolled loop does, is built for each shape.
    """

    def __init__(self, model: Model, phase: str, build: Builder):
        self._model, self._phase, self._build = model, phase, build
        self._patterns: dict[Hashable, tuple[Pattern, ...]] = {}
        #: The functions with symbolic sizes. None where the model needs numbers instead.
        self._general: dict[Hashable, Function | None] = {}
        self._for_shapes: Recent[Hashable, Function] = Recent(_KEPT_FUNCTIONS)

    def __call__(self, batch: Sequence[Array]) -> Any:
        kinds = tuple([(x.ndim, x.dtype) for x in batch])
        shapes = tuple([x.shape for x in batch])
        seen = self._patterns.get(kinds) or [(None, *shape[1:])[: len(shape)] for shape in shapes]
        self._patterns[kinds] = general = tuple(map(_common, seen, shapes))
        if (kinds, general) not in self._general:
            self._general[kinds, general] = None
            # An error that is not due to the symbols is raised again below, with actual sizes.
            with contextlib.suppress(Error, TypeError):
                self._general[kinds, general] = self._built(general, batch)
        if (function := self._general[kinds, general]) is None:
            function = self._for_shapes.find((kinds, shapes), self._built, shapes, batch)
        return function(*batch)

    def _built(self, patterns: Sequence[Pattern], batch: Sequence[Array]) -> Function:
        names = [*(f"x{i or ''}" for i in range(len(batch) - 1)), "y"]
        tensors = []
        with running(self._model, self._phase):
            for name, pattern, array in zip(names, patterns, batch, strict=True):
                tensors.append(Tensor.leaf(symbolic_shape(name, pattern, array.shape), array.dtype))
                tensors[-1].description = f"the batch's {name}"
            return self._build(tensors)


def _common(pattern: Pattern, shape: tuple[int, ...]) -> Pattern:
    return tuple([dim if dim == size else None for dim, size in zip(pattern, shape, strict=True)])


class Records:
    """What the toolkit remembers of a model."""

    def __init__(self, model: Model):
        self.model = model
        #: The compiled passes. Each keeps alive the objects whose ids are in its key, so that
        #: those ids cannot be reused.
        self.passes: Recent[Hashable, tuple[BatchFunction, list[object]]] = Recent(_KEPT_PASSES)
        #: The updater that `run_data` last trained the model with.
        self.updater: Updater | None = None
        #: How many updates `grad_clip` has scaled down. The update's own program counts them.
        self.clipped = Storage((), INT64)

    def __deepcopy__(self, memo: object) -> None:
        """Copy as None, so that a copy of the model starts with no records."""


def require_model(model: object) -> None:
    if not isinstance(model, Model):
        raise DTypeError(
            f"a net or a model is needed, not {type(model).__name__}",
            fix="for a solver give solver.net, and for plain tensors nn.Graph(inputs, outputs)",
        )


def records_of(model: Model) -> Records:
    """The model's `Records`, made on first use.

    They are kept in an attribute of the model, since their plans refer to it and must go when it
    does.
    """
    require_model(model)
    records: Records | None = vars(model).get("_train_records")
    if records is None or records.model is not model:  # a copy brings the original's
        records = vars(model)["_train_records"] = Records(model)
    return records


def pass_for(model: Model, phase: str, purpose: Hashable, build: Builder) -> BatchFunction:
    """The model's cached pass for this purpose, which `build` makes when it is first called.

    `purpose` must hold all that `build` depends on, other than the model.
    """
    passes = records_of(model).passes
    parts = [*callables_of(model), *state_of(model).values()]  # users swap layers
    scopes = model._device(), chosen_precision(), chooses_to_recompute()
    key = purpose, phase, scopes, tuple(map(id, parts))
    return passes.find(key, lambda: (BatchFunction(model, phase, build), parts))[0]


@contextlib.contextmanager
def running(model: Model | None, phase: str) -> Iterator[None]:
    """The scopes in which to build a function of `model`."""
    device = None if model is None else model._device()
    on_device = device_scope(device.kind, device.index) if device else contextlib.nullcontext()
    with on_device, phase_scope(phase):
        yield
