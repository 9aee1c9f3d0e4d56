"""The updater that a solver's `type` stands for."""

from __future__ import annotations

from typing import Any

from dragonlite.caffe.solving import layerwise
from dragonlite.caffe.solving.rates import warm_up_rate
from dragonlite.caffe.solving.settings import SolverSettings
from dragonlite.errors import blaming, did_you_mean
from dragonlite.nn import updaters
from dragonlite.nn.updater import setting_names
from dragonlite.proto import Message

#: Each type's updater, and the solver's fields that are its arguments after the rate.
_RULES: dict[str, tuple[type[updaters.Updater], tuple[str, ...]]] = {
    "SGD": (updaters.SGD, ("momentum",)),
    "Nesterov": (updaters.Nesterov, ("momentum",)),
    "AdaGrad": (updaters.AdaGrad, ("delta",)),
    "RMSProp": (updaters.RMSProp, ("rms_decay", "delta")),
    "AdaDelta": (updaters.AdaDelta, ("momentum", "delta")),
    "Adam": (updaters.Adam, ("momentum", "momentum2", "delta")),
}


def follow_settings(updater: updaters.Updater, settings: SolverSettings, rule: str) -> None:
    """Copy the hyperparameters that `settings` has now into `updater`."""
    fresh = updater_for(settings, rule)
    for name in setting_names(type(fresh)):
        setattr(updater, name, getattr(fresh, name))


def varies(p: Message, iteration: int) -> bool:
    """Whether a hyperparameter other than the rate may still change at or after `iteration`."""
    policies = p.momentum_policy != "fixed" or p.weight_decay_policy != "fixed"
    return bool(policies or p.larc or p.local_lr_auto or iteration <= p.warmup_iter > 0)


def follow_policies(updater: updaters.Updater, p: Message, iteration: int) -> None:
    """Set the momentum and weight decay for `iteration`, by the forks' policies.

    `updater` must already have this iteration's rate.
    """
    progress = iteration / max(p.max_iter, 1)
    if p.weight_decay_policy == "poly":
        growth = (p.max_weight_decay - p.weight_decay) * progress**p.weight_decay_power
        updater.weight_decay = p.weight_decay + growth
    if not isinstance(updater, updaters.SGD):
        return
    momentum = p.momentum
    if p.momentum_policy == "poly":
        momentum += (p.max_momentum - momentum) * progress**p.momentum_power
    elif p.momentum_policy == "opt":
        momentum = (1 - max(updater.base_lr, 0) ** 0.5 / 2) ** 2
        momentum = min(momentum, p.max_momentum) if p.HasField("max_momentum") else momentum
    # Intel's warm-up scales the history to the new rate.
    if 0 < iteration < p.warmup_iter and (before := warm_up_rate(p, iteration - 1)):
        momentum *= updater.base_lr / before
    updater.momentum = momentum


def updater_for(settings: SolverSettings, rule: str) -> updaters.Updater:
    p = settings.proto
    if rule not in _RULES:
        fix = did_you_mean(rule, _RULES) or f"use one of {', '.join(_RULES)}"
        raise settings.error("type", f"unknown solver type {rule!r}", fix)
    updater, fields = _RULES[rule]
    unused = p.momentum and "momentum" not in fields
    settings.require(not unused, "momentum", f"{rule} has no momentum", "remove that field")
    for name in set(fields) - {"delta"} if rule in ("RMSProp", "Adam") else ():
        message = f"{name} is {getattr(p, name):g}"
        settings.require(0 <= getattr(p, name) < 1, name, message, "keep it from 0 to below 1")
    arguments = [getattr(p, name) for name in fields]
    if own := next((name for name in ("larc", "local_lr_auto") if getattr(p, name)), None):
        settings.require(rule == "SGD", own, f"{own} is not supported with {rule}", "use SGD")
        larc = layerwise.ClippingLarc if p.larc_policy == "clip" else layerwise.ScalingLarc
        updater = larc if p.larc else layerwise.Lars
        arguments.append(p.larc_eta if p.larc else p.local_gw_ratio)
    message = f"momentum_policy is not supported with {rule}"
    settings.require(
        p.momentum_policy == "fixed" or rule == "SGD", "momentum_policy", message, "use SGD"
    )
    known = p.regularization_type in ("L1", "L2")
    options: dict[str, Any] = {
        "weight_decay": p.weight_decay,
        # With no decay, Caffe never reads the type.
        "regularization": p.regularization_type if p.weight_decay or known else "L2",
        "clip_gradient": p.clip_gradients if p.clip_gradients >= 0 else None,
        "scale_gradient": 1 / p.iter_size,
    }
    with blaming(settings.source.child("regularization_type").origin()):
        return updater(p.base_lr, *arguments, **options)
