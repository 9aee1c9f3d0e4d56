"""Settings of Caffe's forks that change no result, and so are passed over."""

from __future__ import annotations

# `Message.field`, less the message's "Parameter". With `=value`, only that value is harmless,
# since it turns the fork's feature off.
_SETTINGS = {
    "which library or algorithm computes": (
        "*.engine *.cudnn_math_override *.conv_algos_override *.cudnn_convolution_algo_seeker "
        "Net.default_cudnn_math_override Net.default_conv_algos_override "
        "Transformation.use_gpu_transform"
    ),
    "memory, threads and communication": (
        "Net.eltwise_mem_sharing Net.mem_param Net.reduce_buckets Solver.per_parameter_reduce "
        "Data.threads Data.parser_threads Data.cache ImageData.threads ImageData.cache "
        "ImageData.precache"
    ),
    "what is logged": "Layer.debug Solver.richness Solver.display_sparsity",
    "how numbers are stored": "Solver.store_blobs_in_old_format Solver.solver_data_type",
    "features that are off": (
        "Data.shuffle=false Net.quantize=false Solver.larc=false Solver.local_lr_auto=false "
        "Solver.rampup_interval=0 Solver.warmup_iter=0 Solver.min_lr=0 Solver.min_lr=0.0 "
        "Solver.momentum_policy=fixed Solver.eval_type=classification "
        "Solver.show_per_class_result=false Solver.test_and_snapshot_last_epochs=0 "
        "Solver.sparse_mode=sparse_none Solver.ignore_shape_mismatch=false"
    ),
}
_HARMLESS = frozenset(" ".join(_SETTINGS.values()).split())

#: Intel's values for an `engine` field that Caffe has too.
OTHER_ENGINES = ("MKL2017", "MKLDNN")


def is_harmless(message: str, name: str, token: str) -> bool:
    """Whether the field `name`, which the message type lacks, can be ignored with this value."""
    field = f"{message.removeprefix('V1').removesuffix('Parameter')}.{name}"
    value = token.strip("\"'").lower()
    return not _HARMLESS.isdisjoint((field, f"*.{name}", f"{field}={value}"))
