"""What calling a model does to the caller's graph."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from dragonlite.errors import warn
from dragonlite.graph.calls import Call
from dragonlite.graph.deferred import copy_if_array, tensors_in
from dragonlite.graph.scopes import Mode, mode_scope, setting
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import leaves
from dragonlite.nn.hooked import built_with_hooks
from dragonlite.nn.model import Model, Training, is_learning, paths_of
from dragonlite.ops.scan import probing_scans

#: Whether a model's `build` is running.
_building = ContextVar("building a model", default=False)


def called(model: Model, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The outputs of calling `model`, recorded so that later hooks or freezing rebuild them."""
    inputs = tuple(Tensor.of(x) if isinstance(x, np.ndarray) else x for x in inputs)
    options = {name: copy_if_array(x) for name, x in options.items()}
    return Call(lambda: _built(model, inputs, options), model._call_settings).results()


def _built(model: Model, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    scans: list[Tensor] = []
    probing = contextlib.nullcontext() if model._probes is None else probing_scans(scans)
    with mode_scope(Mode(frozen_statistics=model._frozen_statistics)), probing:
        if model._hooks:
            outputs = built_with_hooks(model._hooks, model._build, inputs, options)
        else:
            outputs = model._build(*inputs, **options)
    if model._probes is not None:
        model._probes += scans or tensors_in(outputs)[:1]
    return outputs


def users_build(model: Model, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Run the model's own `build`. The outermost call also checks for stray variables."""
    outermost = not _building.get()
    with setting(_building, True):
        outputs = model.build(*inputs, **options)
    if outermost:
        _warn_of_strays(model, tensors_in([inputs, options]), tensors_in(outputs))
    return outputs


def _warn_of_strays(model: Model, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Warn of a variable that the model reads but does not hold: it would not train or be saved."""
    own = set(paths_of(model).values())
    for x in leaves(outputs, set(inputs)):
        if x.is_variable and is_learning(x, Training()) and x not in own:
            return warn(
                f"{type(model).__name__} uses {x.label}, which is not among its parameters, so "
                "it is not trained or saved with them",
                "make each layer and variable in __init__, and keep it in an attribute, a list "
                "or a dict; if this one is to stay as it is, set its trainable to False",
            )
    return None
