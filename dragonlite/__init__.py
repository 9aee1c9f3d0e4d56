"""DragonLite: a define-then-run deep-learning runtime. `dragonlite.caffe` is pycaffe on it."""

from dragonlite import nn, ops
from dragonlite.errors import Error
from dragonlite.graph.gradient import grad
from dragonlite.graph.scopes import device_scope, name_scope, phase_scope
from dragonlite.graph.seeds import set_random_seed
from dragonlite.graph.tensor import Tensor, constant
from dragonlite.graph.workspace import Workspace, get_default_workspace
from dragonlite.nn import updaters
from dragonlite.runtime.function import function

__version__ = "0.1.0"

__all__ = [
    "Error",
    "Tensor",
    "Workspace",
    "constant",
    "device_scope",
    "function",
    "get_default_workspace",
    "grad",
    "name_scope",
    "nn",
    "ops",
    "phase_scope",
    "set_random_seed",
    "updaters",
]
