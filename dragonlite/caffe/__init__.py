"""pycaffe, on DragonLite: `import dragonlite.caffe as caffe`."""

from typing import TYPE_CHECKING

from dragonlite.base.lazy import import_on_use

if TYPE_CHECKING:
    from dragonlite.caffe import classifier, coord_map, detector, draw, io, net_spec, proto, pycaffe
    from dragonlite.caffe.catalog.custom import register_layer
    from dragonlite.caffe.classifier import Classifier
    from dragonlite.caffe.compat.alias import install
    from dragonlite.caffe.compat.glog import init_log, log
    from dragonlite.caffe.detector import Detector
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
    from dragonlite.caffe.formats.dialects.fork import Fork
    from dragonlite.caffe.net_spec import NetSpec, params, to_proto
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

TRAIN, TEST = 0, 1

#: The version of Caffe that this behaves as; tools choose their features by it.
__version__ = "1.0.0"

__all__ = [
    "NCCL",
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Blob",
    "BlobVec",
    "Classifier",
    "Detector",
    "Fork",
    "Layer",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "Timer",
    "classifier",
    "coord_map",
    "detector",
    "draw",
    "get_solver",
    "has_nccl",
    "init_log",
    "install",
    "io",
    "layer_type_list",
    "layers",
    "log",
    "net_spec",
    "params",
    "proto",
    "pycaffe",
    "register_layer",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
    "to_proto",
]

_SUBMODULES = (
    "_caffe",
    "classifier",
    "coord_map",
    "detector",
    "draw",
    "io",
    "net_spec",
    "proto",
    "pycaffe",
)
_MEMBERS = {
    "_caffe": "set_random_seed",
    "compat.alias": "install",
    "engine.blob": "Blob",
    "engine.tables": "BlobVec",
    "classifier": "Classifier",
    "detector": "Detector",
    "compat.glog": "init_log log",
    "catalog.custom": "register_layer",
    "engine.registry": "layer_type_list",
    "engine.mode": "set_device set_mode_cpu set_mode_gpu",
    "engine.net": "Net",
    "net_spec": "NetSpec layers params to_proto",
    "engine.parallel": (
        "NCCL has_nccl set_multiprocess set_solver_count set_solver_rank solver_count solver_rank"
    ),
    "engine.python_layer": "Layer",
    "solving.solver": (
        "AdaDeltaSolver AdaGradSolver AdamSolver NesterovSolver "
        "RMSPropSolver SGDSolver Solver get_solver"
    ),
    "engine.timer": "Timer",
    "formats.dialects.fork": "Fork",
}
import_on_use(__name__, _SUBMODULES, _MEMBERS)
