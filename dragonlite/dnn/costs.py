"""OpenCV's estimates of a layer's FLOPs. They follow its formulas, even where those are inexact."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dragonlite.caffe.catalog.window import window_setting
from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.caffe.forks.opencv.importer import ALIASES

_PER_ELEMENT = {
    **dict.fromkeys(("ReLU", "PReLU", "TanH", "AbsVal", "Log", "Sqrt", "Reciprocal", "Sign"), 1),
    **dict.fromkeys(("Ceil", "Floor", "Erf", "Softplus", "Softsign", "Shrink", "Celu", "Selu"), 1),
    **dict.fromkeys(("HardSwish", "HardSigmoid", "ThresholdedRelu", "Sinh", "Cosh", "Tan"), 1),
    **dict.fromkeys(("Sin", "Cos", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"), 1),
    **dict.fromkeys(("ReLU6", "ELU", "Round", "Not", "Scale", "Shift"), 2),
    **dict.fromkeys(("Sigmoid", "Swish", "Mish", "Exp", "BatchNorm"), 3),
    **dict.fromkeys(("Gelu", "GeluApproximation"), 100),
    "Reorg": 21,
    "Softmax": 4,
    "BNLL": 5,
}


def _lrn(layer: NetLayer, shape: Sequence[int]) -> int:
    p, (batch, channels), pixels = layer.spec.proto.lrn_param, shape[:2], math.prod(shape[2:])
    size: int = p.local_size
    if p.norm_region == p.WITHIN_CHANNEL:
        return math.prod(shape) * (2 * size**2 + 2)
    sliding = size + 2 * (channels - size) if size // 2 < channels else 0
    return pixels * (batch * (2 * min(size // 2, channels) + 4 * channels) + sliding)


def flops(layer: NetLayer) -> int:
    """OpenCV's count of a layer's FLOPs, for its blobs' present sizes. Most types count as 0."""
    proto, bottoms = layer.spec.proto, layer.bottoms
    if not (bottoms and layer.tops):
        return 0
    shape, read, written = bottoms[0].shape, bottoms[0].count, layer.tops[0].count
    weights = layer.owned.shapes[0] if layer.owned.shapes else ()
    match kind := ALIASES.get(proto.type, proto.type):
        case "Convolution" | "ConvolutionDepthwise" | "DepthwiseConvolution":  # ignoring groups
            return written * (2 * math.prod(weights[2:]) * shape[1] + 1)
        case "Deconvolution":
            return 2 * weights[0] * math.prod(weights[2:]) * read
        case "InnerProduct":
            return 3 * math.prod(weights) // layer.tops[0].shape[-1] * written
        case "Pooling":
            p, area = proto.pooling_param, 1
            if not p.global_pooling:
                rank = len(shape) - 2
                area = math.prod(
                    window_setting(layer.context(), "pooling_param", "kernel_size", rank)
                )
            return written * (area + int(p.pool != p.MAX))
        case "ROIPooling" | "PSROIPooling":
            return 2 * written
        case "Eltwise":
            return len(bottoms) * read
        case "Axpy":
            return 2 * read + 4 * written
        case "Power":
            return written * (2 if proto.power_param.power == 1 else 10)
        case "Dropout":
            return 0 if proto.dropout_param.scale_train else 2 * written
        case "LRN":
            return _lrn(layer, shape)
        case "MVN":
            return 6 * read + 3 * math.prod(shape[: 1 + proto.mvn_param.normalize_variance])
        case "PriorBox":
            pixels = [math.prod(bottom.shape[2:]) for bottom in bottoms]
            return written // (2 * pixels[0]) * sum(pixels)
    return _PER_ELEMENT.get(kind, 0) * sum(bottom.count for bottom in bottoms)
