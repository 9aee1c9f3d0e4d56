"""Settings of Caffe's forks that change no result, and so are passed over."""

from __future__ import annotations

from dragonlite.caffe.formats.dialects.fork import field_name

# `Message.field`, less the message's "Parameter". With `=value`, only that value is harmless,
# since it turns the fork's feature off.
_SETTINGS = {
    "which library or algorithm computes": (
        "*.engine *.cudnn_math_override *.conv_algos_override *.cudnn_convolution_algo_seeker "
        "Net.default_cudnn_math_override Net.default_conv_algos_override "
        "Transformation.use_gpu_transform Convolution.conv_algorithm "
        "DenseBlock.gpuIdx DenseBlock.workspace_MB DenseBlock.BC_ultra_space_efficient"
    ),
    "memory, threads and communication": (
        "Net.eltwise_mem_sharing Net.mem_param Net.reduce_buckets Solver.per_parameter_reduce "
        "Data.threads Data.parser_threads Data.cache ImageData.threads ImageData.cache "
        "ImageData.precache ImageLabelData.threads Net.multinode Data.multi_gpu_testing"
    ),
    "what is logged or checked": (
        "Layer.debug Solver.richness Solver.display_sparsity Data.verbose "
        "NetQuantization.display_quantization ImageLabelData.check_image_files "
        "VideoData.show_data ImageData.show_data"
    ),
    "how numbers are stored": "Solver.store_blobs_in_old_format Solver.solver_data_type",
    "fields that their fork reads only with others that are not supported": "BatchNorm.filler",
    "features that are off": (
        "Solver.larc_turbo=false Softmax.normalize_type=softmax Accuracy.min_is_better=false "
        "MultiBoxLoss.ignore_difficult_gt=false Transformation.flow=false "
        "ImageData.use_label=true Correlation.do_abs=false Correlation.single_direction=0"
    ),
}
_HARMLESS = frozenset(" ".join(_SETTINGS.values()).split())

#: Intel's values for an `engine` field that Caffe has too.
OTHER_ENGINES = ("MKL2017", "MKLDNN")


def is_harmless(message: str, name: str, token: str) -> bool:
    """Whether the field `name`, which the message type lacks, can be ignored with this value."""
    field = field_name(message, name)
    value = token.strip("\"'").lower()
    return not _HARMLESS.isdisjoint((field, f"*.{name}", f"{field}={value}"))
