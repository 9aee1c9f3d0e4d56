"""Python code that runs around a layer, a model or a tensor, in every pass."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from dragonlite.core.revisions import revisions
from dragonlite.errors import ArgumentError, DTypeError, UnknownNameError, caution, did_you_mean
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import on_inputs
from dragonlite.nn.hooked import MOMENTS, Attachment
from dragonlite.nn.model import Model, state_of


class HookHandle:
    """Removes a hook, also at the end of a `with` block."""

    def __init__(self, site: Model, attachment: Attachment):
        self._site, self._attachment = site, attachment

    def remove(self) -> None:
        if self._attachment in self._site._hooks:
            self._site._hooks = tuple(x for x in self._site._hooks if x is not self._attachment)
            revisions.advance()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Hook(abc.ABC):
    """A subclass sets `hook_type` and defines `hook`, which gets tuples of arrays.

    | `hook_type` | Call | What a result other than None replaces |
    | "forward_pre" | `hook(layer, bottoms)` | the bottoms |
    | "forward" | `hook(layer, bottoms, tops)` | the tops |
    | "backward" | `hook(layer, bottom_diffs, top_diffs)` | the bottoms' diffs |
    """

    hook_type: str

    @abc.abstractmethod
    def hook(self, layer: Any, *arrays: Any) -> Any: ...

    def register(self, target: Model | Tensor) -> HookHandle:
        """Fire in every later pass of a net, a layer or a model, or where a tensor is computed."""
        moment = getattr(self, "hook_type", None)
        if moment not in MOMENTS:
            raise ArgumentError(
                f"{type(self).__name__}.hook_type is {moment!r}",
                fix=f"make it one of {', '.join(MOMENTS)}",
            )
        site = _site_of(target)
        attachment = Attachment(moment, functools.partial(self.hook, target), type(self).__name__)
        site._hooks = (*site._hooks, attachment)
        revisions.advance()
        return HookHandle(site, attachment)


class _TensorSite(Model):
    """A step that passes a tensor on, put between it and its users."""

    def __init__(self, tensor: Tensor):
        unhooked = on_inputs(tensor, tensor.inputs)
        unhooked.remake, unhooked.deferred_form = tensor.remake, tensor.deferred_form
        hooked = self(unhooked)
        tensor.remake = lambda mode: hooked

    def _build(self, *inputs: Any, **options: Any) -> Any:
        return inputs[0]


def _site_of(target: object) -> Model:
    if isinstance(target, Model):
        return target
    if isinstance(target, Tensor) and target.resolved().op is not None:
        return _TensorSite(target.resolved())
    what = f"the variable {target.label}" if isinstance(target, Tensor) else type(target).__name__
    raise DTypeError(
        f"a hook cannot be registered on {what}",
        fix="give a net, net.layer_dict[name], a model or a computed tensor",
    )


class WeightNormClipHook(Hook):
    """Before each forward pass, scales a parameter down if its whole L2 norm exceeds `max_norm`.

    A name is "weight" or "bias" for a Caffe layer, an attribute of a model, or a name in `state()`.
    """

    hook_type = "forward_pre"

    def __init__(self, max_norm: float = 1.0, module_param_names: str | Iterable[str] = "weight"):
        if not max_norm > 0:
            raise ArgumentError(f"max_norm is {max_norm}", fix="make it positive")
        self.max_norm = max_norm
        names = module_param_names
        self.module_param_names = [names] if isinstance(names, str) else list(names)

    def register(self, target: Model | Tensor) -> HookHandle:
        if not isinstance(target, Model):
            raise DTypeError("WeightNormClipHook needs a layer or a model, which has parameters")
        self._clipped(target)
        return super().register(target)

    def _clipped(self, model: Model) -> list[Tensor]:
        known = state_of(model) | model._own_state()
        for name in self.module_param_names:
            if name not in known:
                fix = did_you_mean(name, known) or f"it has {list(known)}"
                raise UnknownNameError(f"the layer has no parameter named {name!r}", fix=fix)
        return [known[name] for name in self.module_param_names]

    def hook(self, layer: Any, *arrays: Any) -> None:
        for weight in self._clipped(layer):
            value = weight.get_value()
            norm = math.sqrt(np.square(value, dtype=np.float64).sum())
            if not math.isfinite(norm):
                caution(f"{weight.label} is not finite, so it was not clipped")
            elif norm > self.max_norm:
                weight.set_value(value * (self.max_norm / (norm + 1e-6)))
