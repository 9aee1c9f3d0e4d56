"""DragonLite: a define-then-run deep-learning runtime. `dragonlite.caffe` is pycaffe on it."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from dragonlite import nn, ops
from dragonlite.errors import Error
from dragonlite.graph.defaults import get_default_workspace
from dragonlite.graph.gradient import grad
from dragonlite.graph.scopes import device_scope, name_scope, phase_scope
from dragonlite.graph.seeds import set_random_seed
from dragonlite.graph.tensor import Tensor, constant
from dragonlite.graph.workspace import Workspace, reset_default_workspace, shared
from dragonlite.nn import updaters
from dragonlite.nn.saved import load_function
from dragonlite.runtime.function import function
from dragonlite.runtime.immediate import run_operator

if TYPE_CHECKING:
    from dragonlite import caffe, dnn, onnx, train

__version__ = "0.1.0"

__all__ = [
    "Error",
    "Tensor",
    "Workspace",
    "caffe",
    "constant",
    "device_scope",
    "dnn",
    "function",
    "get_default_workspace",
    "grad",
    "load_function",
    "name_scope",
    "nn",
    "onnx",
    "ops",
    "phase_scope",
    "reset_default_workspace",
    "run_operator",
    "set_random_seed",
    "shared",
    "train",
    "updaters",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        """What brings the Caffe side with it loads on first use."""
        if name not in ("caffe", "dnn", "onnx", "train"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
