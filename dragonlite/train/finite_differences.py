"""A test of a layer's gradients against finite differences of its own outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import is_float
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.errors import DTypeError, GraphError
from dragonlite.graph.deferred import tensors_in
from dragonlite.graph.gradient import backpropagate
from dragonlite.graph.state import carried_updates
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import leaves
from dragonlite.graph.workspace import is_state
from dragonlite.nn.model import Model, state_of
from dragonlite.ops.settings import number, whole_number
from dragonlite.runtime.function import function
from dragonlite.train.batches import fitted, float_type_of
from dragonlite.train.passes import running

# A long step outweighs float32's rounding, and a short one stays clear of kinks.
_STEPS = (1e-2, 1e-3, 1e-4)
# An array whose gradient should be zero is measured against this share of the largest gradient.
_FLOOR = 1e-2


def finite_difference_check(
    layer: Callable[..., Any],
    *inputs: ArrayLike,
    tolerance: float = 1e-2,
    samples: int = 20,
    phase: str = "TEST",
) -> dict[str, float]:
    """Raise unless `layer`'s gradients match central differences. Returns each array's error.

    `layer` is a function of tensors, a model, a net or a net's layer. The check covers `samples`
    elements of each input and parameter that gets a gradient, so give labels as integers. An
    error is a share of the array's largest gradient. All state is left as it was.
    """
    tolerance, samples = number(tolerance, "tolerance", 0), whole_number(samples, "samples", 1)
    if not callable(layer):
        fix = "give a function of tensors, a model or a net, and then arrays for its inputs"
        raise DTypeError(f"{type(layer).__name__} cannot be called", fix=fix)
    model = layer if isinstance(layer, Model) else None
    arrays = [as_array(x, None, "an input") for x in inputs]
    if model is not None:
        arrays = [fitted(x, float_type_of(model), "an input") for x in arrays]
    generator = np.random.default_rng(0)  # the user's seeded draws must not shift

    with running(model, phase):
        names = {Tensor.of(x): f"input {index}" for index, x in enumerate(arrays)}
        outputs = [y for y in tensors_in(layer(*names)) if is_float(y.dtype)]
        evaluate = _repeatable(outputs)
        weights = [generator.standard_normal(y.shape).astype(y.dtype) for y in evaluate()]
        names |= _parameters(model, outputs)
        gradients = _gradients(outputs, weights, [x for x in names if is_float(x.dtype)])
        analytic = dict(zip(gradients, _repeatable(list(gradients.values()))(), strict=True))

    def cost() -> float:
        return sum(np.vdot(y.astype(float), w) for y, w in zip(evaluate(), weights, strict=True))

    largest = {x: float(np.abs(gradient).max(initial=0)) for x, gradient in analytic.items()}
    errors = {}
    for x, gradient in analytic.items():
        assert x.storage is not None
        scale, errors[names[x]] = max(largest[x], _FLOOR * max(largest.values())) or 1.0, 0.0
        for position in generator.choice(gradient.size, min(samples, gradient.size), replace=False):
            index = tuple(map(int, np.unravel_index(position, gradient.shape)))
            measured = []
            for step in _STEPS:
                measured.append(_difference(cost, x.storage, index, step))
                if (error := float(abs(measured[-1] - gradient[index]) / scale)) <= tolerance:
                    break
            else:
                raise GraphError(
                    f"the gradient of {names[x]} at {list(index)} is {gradient[index]:.6g}, "
                    f"but finite differences give {measured[0]:.6g}",
                    fix="correct the backward code, or move the input off a kink or a tie",
                )
            errors[names[x]] = max(errors[names[x]], error)
    return errors


def _parameters(model: Model | None, outputs: Sequence[Tensor]) -> dict[Tensor, str]:
    known = {} if model is None else {x: name for name, x in state_of(model).items()}
    read = [x for x in leaves(outputs) if is_state(x) and x.trainable]
    return {x: known.get(x) or x.stated_name or f"variable {index}" for index, x in enumerate(read)}


def _gradients(
    outputs: Sequence[Tensor], weights: Sequence[Array], wrt: Sequence[Tensor]
) -> dict[Tensor, Tensor]:
    seeds: dict[Tensor, Tensor] = {}
    for y, weight in zip(outputs, weights, strict=True):
        seed = Tensor.of(weight).reshape(y.shape)
        seeds[y] = seeds[y] + seed if y in seeds else seed
    pairs = zip(wrt, backpropagate(seeds, wrt), strict=True)
    if gradients := {x: gradient for x, gradient in pairs if gradient is not None}:
        return gradients
    fix = "give floating-point inputs, and return tensors that are computed from them"
    raise GraphError("no input or parameter gets a gradient, so there is nothing to check", fix=fix)


def _repeatable(outputs: list[Tensor]) -> Callable[[], list[Array]]:
    """A function that computes `outputs`, then restores random counters and running statistics."""
    run = function([], outputs)
    kept = {x.storage: x.get_value() for x in carried_updates(outputs, ()) if x.storage}

    def call() -> list[Array]:
        try:
            return list(run())
        finally:
            for storage, value in kept.items():
                storage.write(value)

    return call


def _difference(
    cost: Callable[[], float], storage: Storage, index: tuple[int, ...], step: float
) -> float:
    original = storage.read().copy()
    moved, points = original.copy(), []
    try:
        for sign in (1, -1):
            moved[index] = original[index] + sign * step * max(1, abs(original[index]))
            storage.write(moved)
            points.append((float(moved[index]), cost()))  # the step as it was rounded
    finally:
        storage.write(original)
    (right, high), (left, low) = points
    return (high - low) / (right - left)
