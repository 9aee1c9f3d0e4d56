"""Special functions, statistics, orderings and the operators that rearrange."""

# ruff: noqa: E501

import math
from functools import partial

import numpy as np

from dragonlite import ops
from tests.ops.cases.case import (
    CUBE,
    IMAGES,
    INTS,
    POSITIVE,
    H,
    Input,
    N,
    W,
    X,
    case,
    in_torch,
    real,
    whole,
)


def with_gaps(values, sizes):
    return np.where(values > 1.5, np.nan, np.where(values < -1.5, np.inf, values))


def with_zeros(values, sizes):
    return np.where(abs(values) < 0.2, 0, values)


def put(x, indices, values):
    x = x.copy()
    np.put_along_axis(x, indices, values, 1)
    return x


def by_segment(values, segments):
    return np.stack([values[segments == n].sum(0) for n in range(4)])


def survivors(corners, scores):
    boxes, kept = np.hstack([corners, corners + 2]), []
    for i in np.argsort(-scores):
        shared = (
            (np.minimum(boxes[kept, 2:], boxes[i, 2:]) - np.maximum(boxes[kept, :2], boxes[i, :2]))
            .clip(0)
            .prod(1)
        )
        kept += [i] * (shared / (8 - shared) <= 0.3).all().item()
    return np.array(kept)


def sampled(mode, padding, corners, x=IMAGES, grid=(N, 3, 4, 2)):
    return case(
        partial(ops.grid_sample, mode=mode, padding=padding, align_corners=corners),
        in_torch(lambda F, x, grid: F.grid_sample(x, grid, mode, padding, corners)),
        x, Input(grid, -1.6, 1.6, varies=mode != "nearest"),
    )  # fmt: skip


GAPS, FLAGS = Input((N, 19), shaped=with_gaps), whole((N, 3), 0, 2, "bool")

# fmt: off
CASES = {
    "gelu": case(ops.gelu, in_torch(lambda F, x: F.gelu(x)), Input((N, 19), -6, 6)),
    "gelu by tanh": case(partial(ops.gelu, approximate="tanh"), in_torch(lambda F, x: F.gelu(x, approximate="tanh")), Input((N, 19), -6, 6)),
    "erf": case(ops.erf, np.vectorize(math.erf), Input((N, 19), -5, 5)),
    "log1p": case(ops.log1p, np.log1p, Input((N, 19), -0.9, 3)),
    "log1p of little": case(lambda x: ops.log1p(x * 1e-9) * 1e9, lambda x: np.log1p(x * 1e-9) * 1e9, X),
    "expm1": case(ops.expm1, np.expm1, X),
    "expm1 of little": case(lambda x: ops.expm1(x * 1e-9) * 1e9, lambda x: np.expm1(x * 1e-9) * 1e9, X),
    "atan2": case(ops.atan2, np.arctan2, X, X),
    "rsqrt": case(ops.rsqrt, lambda x: x**-0.5, POSITIVE),
    "round": case(ops.round, np.round, Input((N, 19), -9, 9, shaped=lambda x, _: np.floor(x * 4) / 4), order=0),
    "isnan": case(ops.isnan, np.isnan, GAPS, order=0),
    "isfinite": case(ops.isfinite, np.isfinite, GAPS, order=0),
    "var": case(partial(ops.var, axis=(1, 2), ddof=1), lambda x: x.var((1, 2), ddof=1), CUBE),
    "std": case(lambda x: x.std(1, keepdims=True), None, X),
    "prod": case(partial(ops.prod, axis=1), lambda x: x.prod(1), CUBE),
    "prod with zeros": case(lambda x: x.prod(1), None, Input((N, 5, W), shaped=with_zeros), order=1),
    "any": case(lambda x: x.any(1), None, FLAGS, order=0),
    "all": case(lambda x: x.all(1), None, FLAGS, order=0),
    "logsumexp": case(lambda x: ops.logsumexp(x + 800, 1) - 800, lambda x: np.log(np.exp(x).sum(1)), CUBE, tolerance=1e-10),
    "cumsum": case(lambda x: x.cumsum(1), None, CUBE),
    "cumsum of the last axis": case(lambda x: x.cumsum(-1), None, CUBE),
    "cumsum of all integers": case(lambda x: x.cumsum(), None, INTS, order=0),
    "einsum": case(partial(ops.einsum, "bij,bkj->bik"), partial(np.einsum, "bij,bkj->bik"), CUBE, real(N, 2, W)),
    "einsum of three": case(partial(ops.einsum, "...i,ij,j"), partial(np.einsum, "...i,ij,j"), X, real(19, 4), real(4)),
    "einsum of a diagonal": case(partial(ops.einsum, "nii->in"), partial(np.einsum, "nii->in"), real(N, 4, 4)),
    "tril": case(partial(ops.tril, k=1), partial(np.tril, k=1), CUBE),
    "triu": case(ops.triu, np.triu, CUBE),
    "eye": case(lambda x: ops.eye(4, 19, k=1) * x, lambda x: np.eye(4, 19, k=1) * x, real(N, 1, 19)),
    "sort": case(ops.sort, np.sort, CUBE),
    "sort downwards": case(partial(ops.sort, axis=1, descending=True), lambda x: -np.sort(-x, 1), CUBE),
    "argsort": case(ops.argsort, partial(np.argsort, kind="stable"), INTS, order=0),
    "flip": case(partial(ops.flip, axis=(0, 2)), partial(np.flip, axis=(0, 2)), CUBE),
    "roll": case(partial(ops.roll, shift=(2, -3), axis=(1, 2)), partial(np.roll, shift=(2, -3), axis=(1, 2)), CUBE),
    "swapaxes": case(lambda x: x.swapaxes(0, -1), None, CUBE),
    "reshape as in NumPy": case(lambda x: x.reshape(-1, 2, 3).transpose(1, 0, 2).mT.ravel(), None, real(N, 12)),
    "split by sizes": case(lambda x: ops.split(x, sizes=[7, 7, 5], axis=1)[2], lambda x: x[:, 14:], X),
    "put_along_axis": case(ops.put_along_axis, put, X, whole((N, 9), 0, 19), real(N, 9)),
    "segment_sum": case(partial(ops.segment_sum, count=4), by_segment, real(H, 5), whole((H,), 0, 4)),
    "[] from a tensor": case(lambda x, i: x[:, i : i + 4], None, X, whole((), 0, 15)),
    "adaptive_avg_pool": case(partial(ops.adaptive_avg_pool, size=(3, 4)), in_torch(lambda F, x: F.adaptive_avg_pool2d(x, (3, 4))), IMAGES),
    "adaptive_avg_pool evenly": case(partial(ops.adaptive_avg_pool, size=2), in_torch(lambda F, x: F.adaptive_avg_pool2d(x, 2)), real(N, 3, 6, 8)),
    "pixel_shuffle": case(partial(ops.pixel_shuffle, factor=2), in_torch(lambda F, x: F.pixel_shuffle(x, 2)), real(N, 8, H, W)),
    "grid_sample": sampled("bilinear", "zeros", False),
    "grid_sample nearest": sampled("nearest", "border", True),
    "grid_sample bicubic": sampled("bicubic", "reflection", False),
    "grid_sample of volumes": sampled("bilinear", "reflection", True, real(N, 2, 3, H, W), (N, 2, 2, 3, 3)),
    "nms": case(lambda x, scores: ops.nms(ops.concat([x, x + 2], 1), scores, 0.3), survivors, Input((W, 2), 0, 3), real(W), order=0),
    "rms_norm": case(ops.rms_norm, in_torch(lambda F, x, w: F.rms_norm(x, (19,), w, 1e-6)), X, real(19)),
    "cosine_similarity": case(ops.cosine_similarity, in_torch(lambda F, a, b: F.cosine_similarity(a, b)), CUBE, CUBE),
    "conv of the same size": case(partial(ops.conv, pad="same", dilation=(1, 2)), in_torch(lambda F, x, w: F.conv2d(F.pad(x, (2, 2, 1, 2)), w, dilation=(1, 2))), IMAGES, real(4, 6, 4, 3)),
    "conv_transpose with output padding": case(partial(ops.conv_transpose, stride=(2, 3), pad=(1, 0), output_padding=(1, 2)), in_torch(lambda F, x, w: F.conv_transpose2d(x, w, None, (2, 3), (1, 0), (1, 2))), IMAGES, real(6, 2, 3, 3)),
}
