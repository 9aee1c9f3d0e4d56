"""Freezing, redrawing and repairing a model's state."""

from __future__ import annotations

import functools
import re
from typing import TypeVar

import numpy as np

from dragonlite.errors import ArgumentError, caution, did_you_mean
from dragonlite.graph.fillers import fill
from dragonlite.nn.model import Model, descendants, is_learning, parameters_of, paths_of, state_of
from dragonlite.ops.settings import number, one_of
from dragonlite.train.passes import require_model

_M = TypeVar("_M", bound=Model)

_SCHEMES = {
    "orthogonal": functools.partial(fill, "orthogonal"),
    "normal": functools.partial(fill, "normal", std=0.01),
    # A variance of 2 / (fan_in + fan_out), which Caffe's filler of this name does not have.
    "xavier": functools.partial(fill, "glorot_normal", scale=1, mode="average"),
}


def set_lr_mult(
    net: _M, pattern: str | re.Pattern[str], mult: float = 1.0, verbose: bool = False
) -> _M:
    """Assign the multiple of the rate for each parameter that the regular expression matches.

    It must match the start of the name ("conv1/param:0") or the path ("conv1/weight"), so "conv1"
    also finds conv10, and "conv1/" does not. 0 stops decay and momentum too.
    """
    require_model(net)
    mult = number(mult, "mult")
    try:
        regex = re.compile(pattern)
    except (re.error, TypeError) as error:
        message = f"{pattern!r} is not a regular expression: {error}"
        raise ArgumentError(message, fix="write .* for any text, or use re.escape") from None
    parameters = parameters_of(net)
    by_path = {x for path, x in paths_of(net).items() if regex.match(path)}
    matched = {name: x for name, x in parameters.items() if regex.match(name) or x in by_path}
    for name, x in matched.items():
        x.lr_mult = mult
        if verbose:
            print(f"Set lr_mult of {name} to {mult}")
    if not matched:
        owners = [name.rpartition("/")[0] or name for name in parameters]
        hint = did_you_mean(regex.pattern, owners) or "net_info lists the names"
        caution(f"no parameter's name starts with {regex.pattern!r}; {hint}")
    return net


def freeze_bn(net: _M, use_global_stats: bool = True) -> _M:
    """Make every batch normalisation use its stored statistics, and stop updating them.

    Scales and shifts still train. With False, each follows the phase, whatever its prototxt says.
    """
    require_model(net)
    empty = []
    for path, part in descendants(net):
        part._freeze_statistics(bool(use_global_stats))
        if use_global_stats and part._lacks_statistics():
            empty.append(path[:-1] or part._kind())
    if empty:
        caution(
            f"{', '.join(empty)}: no statistics are stored, and a variance of 0 multiplies by "
            "1 / sqrt(eps); load trained weights, or train before freezing"
        )
    return net


def purge_model_nan(
    net: Model, nan: float = 0.0, posinf: float = 0.0, neginf: float = 0.0, verbose: bool = False
) -> None:
    """Replace what is not finite in all state. An updater's history needs its own `reset()`."""
    require_model(net)
    for name, x in state_of(net).items():
        value = x.get_value()
        if count := value.size - np.count_nonzero(np.isfinite(value)):
            x.set_value(np.nan_to_num(value, nan=nan, posinf=posinf, neginf=neginf))
            if verbose:
                print(f"{name} : Overwritten {count} values...")


def init_weights(net: Model, scheme: str = "orthogonal") -> None:
    """Redraw the matrices and filters that are not frozen: "orthogonal", "normal" or "xavier".

    Biases, scales and statistics stay. Packed recurrent weights are drawn gate by gate.
    """
    require_model(net)
    draw = _SCHEMES[one_of(scheme, "scheme", list(_SCHEMES))]
    print(f"Warning: replacing the model's weights with {scheme} ones")
    for _, part in descendants(net):
        if any(is_learning(*pair) for pair in part._own_training().items()):
            part._redraw_matrices(draw)
