"""DragonLite: a define-then-run deep-learning runtime. `dragonlite.caffe` is pycaffe on it."""

from typing import TYPE_CHECKING

from dragonlite.base import version as _version
from dragonlite.base.lazy import import_on_use

if TYPE_CHECKING:
    from dragonlite import caffe, dnn, gpu, nn, onnx, ops, train
    from dragonlite.errors import Error
    from dragonlite.graph.defaults import get_default_workspace
    from dragonlite.graph.gradient import grad
    from dragonlite.graph.scopes import (
        device_scope,
        name_scope,
        phase_scope,
        precision_scope,
        recompute_scope,
    )
    from dragonlite.graph.seeds import set_random_seed
    from dragonlite.graph.tensor import Tensor, constant
    from dragonlite.graph.workspace import Workspace, reset_default_workspace, shared
    from dragonlite.nn import schedules, updaters
    from dragonlite.nn.checkpoints import load_checkpoint, save_checkpoint
    from dragonlite.nn.saved import load_function
    from dragonlite.ops.control import cond, custom_gradient, scan
    from dragonlite.quantization.quantizing import quantize
    from dragonlite.runtime.devices import get_num_threads, set_num_threads
    from dragonlite.runtime.function import function
    from dragonlite.runtime.immediate import run_operator
    from dragonlite.runtime.while_loop import while_loop

__version__ = _version.VERSION

__all__ = [
    "Error",
    "Tensor",
    "Workspace",
    "caffe",
    "cond",
    "constant",
    "custom_gradient",
    "device_scope",
    "dnn",
    "function",
    "get_default_workspace",
    "get_num_threads",
    "gpu",
    "grad",
    "load_checkpoint",
    "load_function",
    "name_scope",
    "nn",
    "onnx",
    "ops",
    "phase_scope",
    "precision_scope",
    "quantize",
    "recompute_scope",
    "reset_default_workspace",
    "run_operator",
    "save_checkpoint",
    "scan",
    "schedules",
    "set_num_threads",
    "set_random_seed",
    "shared",
    "train",
    "updaters",
    "while_loop",
]

_SUBMODULES = (
    "caffe",
    "dnn",
    "errors",
    "gpu",
    "nn",
    "nn.schedules",
    "nn.updaters",
    "onnx",
    "ops",
    "train",
)
_MEMBERS = {
    "errors": "Error",
    "graph.defaults": "get_default_workspace",
    "graph.gradient": "grad",
    "graph.scopes": "device_scope name_scope phase_scope precision_scope recompute_scope",
    "graph.seeds": "set_random_seed",
    "graph.tensor": "Tensor constant",
    "graph.workspace": "Workspace reset_default_workspace shared",
    "nn.checkpoints": "load_checkpoint save_checkpoint",
    "ops.control": "cond custom_gradient scan",
    "runtime.while_loop": "while_loop",
    "nn.saved": "load_function",
    "quantization.quantizing": "quantize",
    "runtime.devices": "get_num_threads set_num_threads",
    "runtime.function": "function",
    "runtime.immediate": "run_operator",
}
import_on_use(__name__, _SUBMODULES, _MEMBERS)
