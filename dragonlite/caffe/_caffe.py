"""The names in pycaffe's extension module, which some scripts import directly."""

from dragonlite.caffe import __version__
from dragonlite.caffe.compat.glog import init_log, log
from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.mode import set_device, set_mode_cpu, set_mode_gpu
from dragonlite.caffe.engine.net import Net
from dragonlite.caffe.engine.parallel import (
    NCCL,
    has_nccl,
    set_multiprocess,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
from dragonlite.caffe.engine.python_layer import Layer
from dragonlite.caffe.engine.registry import layer_type_list
from dragonlite.caffe.engine.tables import BlobVec
from dragonlite.caffe.engine.timer import Timer
from dragonlite.caffe.solving.solver import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    Solver,
    get_solver,
)
from dragonlite.graph.seeds import set_random_seed

__all__ = [
    "NCCL",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Blob",
    "BlobVec",
    "Layer",
    "NesterovSolver",
    "Net",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "Timer",
    "__version__",
    "get_solver",
    "has_nccl",
    "init_log",
    "layer_type_list",
    "log",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
]
