"""The training toolkit. Each tool takes a Caffe net or a scripted model alike."""

from dragonlite.train.batches import Batcher
from dragonlite.train.building import get_activation, parse_ctx, repeat_module
from dragonlite.train.dictionaries import invert_dict, load_dict
from dragonlite.train.epochs import run_data, run_minibatch
from dragonlite.train.finite_differences import finite_difference_check
from dragonlite.train.gradients import clip_global_norm, grad_check, time_grads
from dragonlite.train.hooks import Hook, HookHandle, WeightNormClipHook
from dragonlite.train.inspection import model_size, net_info, recursive_visit, total_param_num
from dragonlite.train.metrics import CMA, MetricLogger, norm
from dragonlite.train.saving import SaveManager
from dragonlite.train.tensorboard import TensorBoard
from dragonlite.train.weights import freeze_bn, init_weights, purge_model_nan, set_lr_mult

__all__ = [
    "CMA",
    "Batcher",
    "Hook",
    "HookHandle",
    "MetricLogger",
    "SaveManager",
    "TensorBoard",
    "WeightNormClipHook",
    "clip_global_norm",
    "finite_difference_check",
    "freeze_bn",
    "get_activation",
    "grad_check",
    "init_weights",
    "invert_dict",
    "load_dict",
    "model_size",
    "net_info",
    "norm",
    "parse_ctx",
    "purge_model_nan",
    "recursive_visit",
    "repeat_module",
    "run_data",
    "run_minibatch",
    "set_lr_mult",
    "time_grads",
    "total_param_num",
]
