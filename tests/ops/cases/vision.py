"""Convolution, pooling, regions, resizing and normalisation."""

# ruff: noqa: E501

from functools import partial

import numpy as np

from dragonlite import ops
from tests.ops.cases.case import CUBE, IMAGES, H, Input, N, W, X, case, in_torch, real
from tests.support import formulas, region_formulas


def conv(x, w, *bias, **options):
    return case(partial(ops.conv2d, **options), partial(formulas.conv, **options), x, w, *bias)


def pool(kind, x, **options):
    build = partial(getattr(ops, f"{kind}_pool"), **options)
    return case(build, partial(formulas.pool, kind=kind, **options), x)


def boxes(draws, sizes):
    """Some are tiny, some inside out, and some partly or wholly outside the image."""
    corner = draws[..., 1:3] * 22 - 5
    rows = np.concatenate(
        [np.floor(draws[..., :1] * sizes[N]), corner, corner + draws[..., 3:] ** 2 * 30 - 1], -1
    )
    return np.round(rows * 16) / 16 + [0, 0.013, 0.013, 0.013, 0.013]


def over_regions(name, x, **options):
    """Seven regions for each image."""
    build, formula = (partial(getattr(home, name), **options) for home in (ops, region_formulas))
    return case(
        lambda a, r: build(a, r.reshape((-1, 5))),
        lambda a, r: formula(a, r.reshape(-1, 5)),
        x,
        ROIS,
    )


def resize(kind, torch_options, x=IMAGES, **options):
    return case(
        partial(getattr(ops, f"resize_{kind}"), **options),
        in_torch(lambda F, a: F.interpolate(a, **torch_options)),
        x,
    )


def sampled_from_the_corner(x, size):
    for axis, new in enumerate(size, 2):
        old = x.shape[axis]
        x = np.apply_along_axis(
            lambda row, old=old, new=new: np.interp(np.arange(new) * old / new, range(old), row),
            axis,
            x,
        )
    return x


def lrn_within(x):
    squares = np.lib.stride_tricks.sliding_window_view(
        np.pad(x * x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3)
    )
    return x / (1 + 0.5 * squares.mean((4, 5))) ** 0.75


ROIS = Input((N, 7, 5), 0, 1, varies=False, shaped=boxes)
GAIN, STATISTIC = real(6), Input((6,), 0.5, 2, varies=False)

# fmt: off
CASES = {
    "conv2d": conv(IMAGES, real(5, 6, 3, 3), real(5), pad=1),
    "conv2d rectangular": conv(IMAGES, real(3, 6, 2, 3), stride=(2, 3), pad=(0, 2), dilation=(2, 1)),
    "conv2d grouped": conv(IMAGES, real(4, 3, 1, 2), group=2),
    "conv2d depthwise": conv(IMAGES, real(6, 1, 3, 3), stride=2, pad=1, group=6),
    "conv of signals": case(partial(ops.conv, stride=2, pad=1), in_torch(lambda F, x, w: F.conv1d(x, w, None, 2, 1)), CUBE, real(3, 5, 4)),
    "conv of volumes": case(partial(ops.conv, pad=(1, 0, 0)), in_torch(lambda F, x, w: F.conv3d(x, w, None, 1, (1, 0, 0))), real(N, 2, 3, H, W), real(3, 2, 2, 3, 1)),
    "conv_transpose": case(partial(ops.conv_transpose, stride=(2, 3), pad=1, group=2), in_torch(lambda F, x, w, b: F.conv_transpose2d(x, w, b, (2, 3), 1, groups=2)), IMAGES, real(6, 2, 3, 4), real(4)),
    "im2col": case(lambda a: ops.flatten(ops.im2col(a, (2, 3), 2, 1), 2), in_torch(lambda F, a: F.unfold(a, (2, 3), 1, 1, 2)), IMAGES),
    "max_pool": pool("max", IMAGES, kernel=2, stride=2),
    "max_pool overlapping": pool("max", IMAGES, kernel=(3, 4), stride=(2, 3), pad=1),
    "max_pool floor": pool("max", IMAGES, kernel=2, stride=3, ceil_mode=False),
    "max_pool global": case(lambda a: ops.max_pool(a, None), lambda a: a.max((2, 3), keepdims=True), IMAGES),
    "avg_pool": pool("avg", IMAGES, kernel=2, stride=2),
    "avg_pool padded": pool("avg", IMAGES, kernel=(3, 4), stride=(2, 3), pad=(1, 2)),
    "avg_pool with gaps": pool("avg", IMAGES, kernel=1, stride=4),
    "avg_pool global": case(lambda a: ops.avg_pool(a, None), lambda a: a.mean((2, 3), keepdims=True), IMAGES),

    "roi_pool": over_regions("roi_pool", real(N, 19, H, W), size=(2, 4), spatial_scale=0.5),
    "roi_pool of one channel": over_regions("roi_pool", real(N, 1, H, W), size=(1, 2), spatial_scale=1),
    "roi_align": over_regions("roi_align", real(N, 19, H, W), size=(2, 3), spatial_scale=0.5, sampling_ratio=0),
    "roi_align with a fixed grid": over_regions("roi_align", real(N, 1, H, W), size=(3, 1), spatial_scale=0.75, sampling_ratio=2),
    "psroi_pool": over_regions("psroi_pool", real(N, 12, H, W), size=2, spatial_scale=0.5),
    "resize_nearest": resize("nearest", {"scale_factor": (2, 0.5), "recompute_scale_factor": True}, scale=(2, 0.5)),
    "resize_nearest to a size": resize("nearest", {"size": (16, 4)}, size=(16, 4)),
    "resize_nearest aligned": case(partial(ops.resize_nearest, size=(5, 1), align_corners=True), lambda a: a[:, :, np.floor(np.linspace(0, a.shape[2] - 1, 5) + 0.5).astype(int), :1], IMAGES),
    "resize_bilinear": resize("bilinear", {"size": (17, 4), "mode": "bilinear"}, size=(17, 4)),
    "resize_bilinear by a scale": resize("bilinear", {"scale_factor": 1.5, "mode": "bilinear", "recompute_scale_factor": True}, scale=1.5),
    "resize_bilinear aligned": resize("bilinear", {"size": (1, 20), "mode": "bilinear", "align_corners": True}, size=(1, 20), align_corners=True),
    "resize_bilinear from the corner": case(partial(ops.resize_bilinear, size=(11, 5), half_pixel=False), partial(sampled_from_the_corner, size=(11, 5)), IMAGES),
    "resize_bilinear like another": case(lambda a, b: ops.resize_bilinear(a, b) * b, in_torch(lambda F, a, b: F.interpolate(a, b.shape[2:], mode="bilinear") * b), real(N, 6, 3, 4), IMAGES),

    "lrn": case(partial(ops.lrn, size=3, alpha=0.5, k=2), in_torch(lambda F, a: F.local_response_norm(a, 3, 0.5, 0.75, 2)), IMAGES),
    "lrn within a channel": case(partial(ops.lrn, size=3, alpha=0.5, within_channel=True), lrn_within, IMAGES),
    "mvn": case(lambda a: ops.mvn(a, (1, 2), 0.1), lambda a: (a - a.mean((1, 2), keepdims=True)) / (a.std((1, 2), keepdims=True) + 0.1), CUBE),
    "batch_norm": case(ops.batch_norm, in_torch(lambda F, x, m, v, g, b: F.batch_norm(x, None, None, g, b, True)), IMAGES, STATISTIC, STATISTIC, GAIN, GAIN),
    "batch_norm with statistics": case(partial(ops.batch_norm, use_stats=True), in_torch(lambda F, *a: F.batch_norm(*a)), IMAGES, STATISTIC, STATISTIC, GAIN, GAIN),
    "batch_norm channels last": case(partial(ops.batch_norm, axis=-1, eps=0.01), lambda x, m, v: formulas.standardize(x, (0, 1), 0.01), real(N, W, 6), STATISTIC, STATISTIC),
    "group_norm": case(lambda x, g, b: ops.group_norm(x, 3, g, b), in_torch(lambda F, x, g, b: F.group_norm(x, 3, g, b)), IMAGES, GAIN, GAIN),
    "instance_norm": case(ops.instance_norm, in_torch(lambda F, x, g, b: F.instance_norm(x, weight=g, bias=b)), IMAGES, GAIN, GAIN),
    "layer_norm": case(partial(ops.layer_norm, axis=1), in_torch(lambda F, x, g, b: F.layer_norm(x, g.shape, g, b)), real(N, 5, 3), real(5, 3), real(5, 3)),
    "layer_norm plain": case(ops.layer_norm, lambda x: formulas.standardize(x, -1, 1e-5), X),
    "l2_norm": case(ops.l2_norm, lambda x: x / np.linalg.norm(x, axis=1, keepdims=True), CUBE),
}
# fmt: on
