"""The switches of the CUDA back end. Each starts from an environment variable."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields, replace
from typing import Any

from dragonlite.errors import ArgumentError, did_you_mean
from dragonlite.graph.op import NARROW_PRECISIONS
from dragonlite.graph.scopes import checked_precision


@dataclass(frozen=True)
class Settings:
    #: For the products and convolutions that were built outside any `precision_scope`.
    precision: str = "float32"
    #: Whether to refuse the cuDNN plans whose results can differ from run to run.
    deterministic: bool = False
    #: Whether work that recurs is replayed as a CUDA graph.
    graphs: bool = True
    cudnn: bool = True
    cublas: bool = True

    def __post_init__(self) -> None:
        if checked_precision(self.precision, "the GPU's precision") in NARROW_PRECISIONS:
            message = (
                f"the GPU's precision is {self.precision!r}, which is chosen as a graph is built"
            )
            raise ArgumentError(message, fix="use precision_scope, or DRAGONLITE_PRECISION")
        for name in _SWITCHES:
            if not isinstance(value := getattr(self, name), bool):
                raise ArgumentError(f"{name} is {value!r}", fix="give True or False")

    def for_operator(self, precision: str | None) -> Settings:
        """These settings, for an operator built in a scope of this precision, or in none."""
        is_stated = precision not in NARROW_PRECISIONS
        return replace(self, precision=precision) if precision and is_stated else self


_NAMES = [field.name for field in fields(Settings)]
_SWITCHES = [name for name in _NAMES if name != "precision"]
_chosen: Settings | None = None


def _from_environment() -> Settings:
    stated: dict[str, Any] = {}
    for name in _NAMES:
        variable = f"DRAGONLITE_GPU_{name.upper()}"
        if text := os.environ.get(variable):
            if name in _SWITCHES and text not in ("0", "1"):
                raise ArgumentError(f"{variable} is {text!r}", fix="set it to 0 or 1")
            stated[name] = text == "1" if name in _SWITCHES else text
    return Settings(**stated)


def current_settings() -> Settings:
    return _chosen or configure()


def configure(**changes: str | bool) -> Settings:
    """Change the GPU's settings for every later call, and return them all."""
    global _chosen
    for name in changes.keys() - set(_NAMES):
        raise ArgumentError(
            f"the GPU has no setting {name!r}",
            fix=did_you_mean(name, _NAMES) or f"choose among {', '.join(_NAMES)}",
        )
    stated: dict[str, Any] = changes
    settings = replace(_chosen or _from_environment(), **stated)
    if _chosen is None or settings != _chosen:  # programs choose their plans again for a new object
        _chosen = settings
    return _chosen
