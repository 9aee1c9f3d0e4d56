"""FlowNet's layers, and LiteFlowNet's."""

import itertools
import math

import numpy as np

from tests.support import fork_formulas as f
from tests.support.forks.table import case

IMAGES = (1, 2, 4, 5)


def correlation(a, b, pad, kernel, reach, stride, step, compare=np.multiply):
    a, b = (np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]) for x in (a, b))
    moves = [step * k for k in range(-(reach // step), reach // step + 1)]
    rows, columns = (range(reach, side - reach - kernel + 1, stride) for side in a.shape[2:])

    def patch(x, top, left):
        return x[0, :, top : top + kernel, left : left + kernel]

    return [
        [
            [
                [compare(patch(a, y, x), patch(b, y + down, x + across)).mean() for x in columns]
                for y in rows
            ]
            for down, across in itertools.product(moves, moves)
        ]
    ]


def warped(image, flow):
    y = np.zeros_like(image)
    for row, column in np.ndindex(image.shape[2:]):
        x, down = np.array([column, row]) + flow[0, :, row, column]
        if 0 <= x < image.shape[3] and 0 <= down < image.shape[2]:
            y[0, :, row, column] = f.sampled(image[0], down, x)
    return y


def filtered(image, size, centre, weight):
    """Each pixel is a weighted mean. `centre` and `weight` take the axis first."""
    y = np.zeros((*image.shape[:2], *size))
    for row, column in np.ndindex(size):
        down, across = (
            [weight(axis, abs(k - centre(axis, place))) for k in range(image.shape[2 + axis])]
            for axis, place in enumerate((row, column))
        )
        weights = np.outer(down, across)
        y[..., row, column] = (image * weights).sum((2, 3)) / weights.sum()
    return y


def cubic(x):
    return x * x * (1.5 * x - 2.5) + 1 if x <= 1 else (x * (x * (2.5 - x / 2) - 4) + 2) * (x < 2)


def resampled(image, size, kernel, smooths):
    steps = np.divide(image.shape[2:], size)
    return filtered(
        image,
        size,
        lambda axis, k: k * steps[axis] + steps[1 - axis] / 2 - 0.5,
        lambda axis, far: kernel(far / steps[axis] if smooths else far),
    )


case(
    "Correlation of flownet",
    "correlation_param { pad: 2 kernel_size: 1 max_displacement: 2 stride_2: 2 }",
    lambda a, b: correlation(a, b, 2, 1, 2, 1, 2),
    x=IMAGES,
    z=IMAGES,
)
case(
    "Correlation of flownet by patches",
    "correlation_param { pad: 2 kernel_size: 3 max_displacement: 1 stride_1: 2 "
    "correlation_type: SUBTRACT }",
    lambda a, b: correlation(a, b, 2, 3, 1, 2, 1, lambda p, q: abs(p - q)),
    x=IMAGES,
    z=IMAGES,
)
case("FlowWarp of flownet", "", warped, x=IMAGES, flow=IMAGES)
case("ChannelNorm of flownet", "", lambda x: np.linalg.norm(x, axis=1, keepdims=True))
case(
    "Downsample of flownet",
    "downsample_param { top_height: 2 top_width: 3 }",
    lambda x: filtered(
        x, (2, 3), lambda axis, k: k * (3 - axis), lambda axis, far: max(1 - far / (3 - axis), 0)
    ),
    x=IMAGES,
)
case(
    "Resample of flownet",
    "resample_param { height: 2 width: 3 }",
    lambda x: resampled(x, (2, 3), lambda far: max(1 - far, 0), True),
    x=IMAGES,
)
case(
    "Resample of flownet by cubics",
    "resample_param { height: 8 width: 10 type: CUBIC }",
    lambda x: resampled(x, (8, 10), cubic, False),
    x=IMAGES,
)
case(
    "Resample of flownet by repeating",
    "resample_param { height: 4 width: 6 type: NEAREST }",
    lambda x: x.repeat(2, 2).repeat(2, 3),
)
case(
    "Accum of flownet",
    "",
    lambda x, z: np.concatenate([x, f.interp(z, 4, 5)], 1),
    x=IMAGES,
    z=(1, 1, 2, 3),
)
case("Eltwise of flownet", "eltwise_param { coeff: 0.05 }", lambda x: 0.05 * x)
UNKNOWN = np.where(np.arange(20).reshape(4, 5) % 7, 0.01, math.nan) + np.zeros(IMAGES)
case("L1Loss of flownet", "", lambda x, z: np.nansum(abs(x - z)), x=IMAGES, z=UNKNOWN)
case(
    "L1Loss of flownet by pixels",
    "l1_loss_param { l2_per_location: true normalize_by_num_entries: true }",
    lambda x, z: np.sqrt(np.nansum((x - z) ** 2, 1) + 0.01).sum() / 17,
    x=IMAGES,
    z=UNKNOWN,
)
case(
    "LpqLoss of flownet",
    "lpq_loss_param { p: 2 q: 0.2 }",
    lambda x, z: ((((x - z) ** 2).sum(1) + 0.01) ** 0.2).sum(),
    x=IMAGES,
    z=IMAGES,
)
# Mirrored, and moved by a quarter of the crop's width.
MOVED = np.r_[1, 0.25, np.zeros(40)].reshape(1, 42, 1, 1)
PICTURE = np.arange(48.0).reshape(1, 1, 6, 8)
case(
    "DataAugmentation of flownet",
    "augmentation_param { crop_height: 2 crop_width: 4 }",
    lambda x, *_: np.minimum(x[..., 2:4, 7:3:-1], x[..., 2:4, 7:] - 0.05),
    False,
    x=PICTURE,
    table=MOVED,
)
case(
    "GenerateAugmentationParameters of flownet",
    'augmentation_param { mode: "add" translate_x { rand_type: "uniform" mean: 0.125 spread: 0 } }',
    lambda x, *_: x + 0.125 * np.eye(42)[1].reshape(x.shape),
    False,
    x=MOVED * 0,
    image=PICTURE,
    crop=np.zeros((1, 1, 2, 4)),
)
case(
    "FlowAugmentation of flownet",
    "augmentation_param { crop_height: 2 crop_width: 4 }",
    lambda *_: np.tile([[[-2.0]], [[3]]], (1, 1, 2, 4)),
    False,
    x=np.tile([[[2]], [[3]]], (1, 1, 6, 8)),
    first=MOVED,
    second=MOVED,
)
case("Grid of liteflownet", "", lambda x: np.mgrid[:4, :5][None, ::-1], False, x=IMAGES)
PLACES = np.mgrid[:4, :5][None, ::-1] * 0.7 + 0.05
case(
    "Warp of liteflownet",
    "",
    lambda x, z: warped(x, z - np.mgrid[:4, :5][::-1]),
    x=IMAGES,
    z=PLACES,
)
case("NegSquare of liteflownet", "", lambda x: -x * x)
case(
    "ExpMax of liteflownet",
    "",
    lambda x: np.exp(x - x.max(1, keepdims=True)),
    lambda dy, x: dy * np.exp(x - x.max(1, keepdims=True)),
)
