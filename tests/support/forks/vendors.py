"""The layers of NVIDIA's, Intel's and TI's forks. Their rounding has tests of its own."""

import numpy as np

from tests.support import fork_formulas as f
from tests.support.forks.table import case

case("L1Loss of nvidia", "", lambda x, z: abs(x - z).sum() / 2, x=(2, 6), z=(2, 6))
case(
    "BatchNorm of intel",
    "batch_norm_param { stats_batch_size: 1 eps: 0.5 }",
    lambda x, *_: np.concatenate([f.standardized(part[None], 0.5) for part in x]),
)
case(
    "Concat of intel",
    "concat_param { per_fla_fuse: true }",
    lambda *xs: np.hstack([np.moveaxis(x, 1, 3).reshape(2, -1) for x in xs]),
    z=(2, 2, 1, 2),
)
for fork in "intel", "ti":
    case(
        f"InnerProduct of {fork}",
        "inner_product_param { num_output: 2 }",
        lambda x, w, bias: x @ w.T + bias,
        x=(3, 4),
    )
    case(
        f"Convolution of {fork}",
        "convolution_param { num_output: 2 kernel_size: 1 }",
        lambda x, w, bias: np.einsum("ncyx,oc->noyx", x, w[..., 0, 0]) + f.channelwise(bias),
    )
case(
    "Deconvolution of ti",
    "convolution_param { num_output: 2 kernel_size: 1 }",
    lambda x, w, bias: np.einsum("ncyx,co->noyx", x, w[..., 0, 0]) + f.channelwise(bias),
)
case("FixedPoint of ti", "", lambda x: x, lambda dy, x: dy)  # the first pass only finds the range
