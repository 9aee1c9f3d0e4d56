"""pycaffe, on DragonLite: `import dragonlite.caffe as caffe`."""

from dragonlite.caffe.alias import install
from dragonlite.caffe.blob import Blob
from dragonlite.caffe.layers.registry import layer_type_list
from dragonlite.caffe.mode import set_device, set_mode_cpu, set_mode_gpu
from dragonlite.caffe.net import Net
from dragonlite.caffe.solving.solver import SGDSolver, Solver, get_solver
from dragonlite.graph.seeds import set_random_seed

TRAIN, TEST = 0, 1

#: The version of Caffe that this behaves as; tools choose their features by it.
__version__ = "1.0.0"

__all__ = [
    "TEST",
    "TRAIN",
    "Blob",
    "Net",
    "SGDSolver",
    "Solver",
    "get_solver",
    "install",
    "layer_type_list",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_random_seed",
]
