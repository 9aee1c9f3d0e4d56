"""The updater that a solver's `type` stands for."""

from __future__ import annotations

from typing import Any

from dragonlite.caffe.solving.settings import SolverSettings
from dragonlite.errors import blaming, did_you_mean
from dragonlite.nn import updaters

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
    """Give `updater` the numbers that `settings` has now."""
    fresh = updater_for(settings, rule)
    for name in updaters.setting_names(type(fresh)):
        setattr(updater, name, getattr(fresh, name))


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
    known = p.regularization_type in ("L1", "L2")
    options: dict[str, Any] = {
        "weight_decay": p.weight_decay,
        # With no decay, Caffe never reads the type.
        "regularization": p.regularization_type if p.weight_decay or known else "L2",
        "clip_gradient": p.clip_gradients if p.clip_gradients >= 0 else None,
        "scale_gradient": 1 / p.iter_size,
    }
    with blaming(settings.source.child("regularization_type").origin()):
        return updater(p.base_lr, *(getattr(p, name) for name in fields), **options)
