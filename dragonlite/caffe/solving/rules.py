"""The updater that a solver's `type` stands for."""

from __future__ import annotations

from typing import Any

from dragonlite.caffe.solving.settings import SolverSettings
from dragonlite.errors import blaming
from dragonlite.nn.updaters import SGD, Updater


def updater_for(settings: SolverSettings, rule: str) -> Updater:
    p = settings.proto
    old_style = p.HasField("solver_type") and p.solver_type != p.SGD
    settings.require(
        rule == "SGD" and not old_style, "type", "only the SGD solver is supported", "use it"
    )
    options: dict[str, Any] = {
        "weight_decay": p.weight_decay,
        "regularization": p.regularization_type,
        "clip_gradient": p.clip_gradients if p.clip_gradients >= 0 else None,
        "scale_gradient": 1 / p.iter_size,
    }
    with blaming(settings.source.child("regularization_type").origin()):
        return SGD(p.base_lr, p.momentum, **options)
