"""Random operators. Their values are compared through statistics, and their kernels draw alike."""

# ruff: noqa: E501

import math

import numpy as np

from dragonlite import ops
from tests.ops.cases.case import H, Input, N, W, case, real
from tests.support import formulas

WIDE = Input((N, 4001), 1, 2)


def draws(build, mean, std, reach=math.inf):
    """`reach` is the greatest distance from the mean."""

    def summary(y, x):
        z = (y - mean) / std
        farthest = [] if reach == math.inf else [abs(y - mean).max() / reach]
        return [z.mean(), z.std(), np.mean(z.ravel()[1:] * z.ravel()[:-1]), *farthest]

    expected = [0, 1, 0] + [1] * (reach < math.inf)
    return case(build, lambda x: expected, WIDE, order=0, summary=summary, tolerance=0.03)


def dropped(build, x, share, whole_axes=()):
    """The share of zeros, the mean gain, and how much the gain varies where it should not."""

    def summary(y, x):
        gain = y / x
        return [np.mean(y == 0), gain.mean(), np.ptp(gain[y != 0]), np.ptp(gain, whole_axes).max()]

    return case(build, lambda x: [share, 1, 0, 0], x, summary=summary, tolerance=0.03)


def frequencies(y, x):
    return (y[..., None] == np.arange(5)).mean(1)


# fmt: off
CASES = {
    "randint": draws(lambda x: ops.randint(x, -2, 3), 0, math.sqrt(2), 2),
    "random_uniform": draws(lambda x: ops.random_uniform(x, 1, 4), 2.5, 0.75**0.5, 1.5),
    "random_normal": draws(lambda x: ops.random_normal(x, -1, 2), -1, 2),
    "truncated_normal": draws(lambda x: ops.truncated_normal(x, 1, 0.5, "float64"), 1, 0.5 * 0.8796, 1),
    "glorot_uniform": draws(lambda x: ops.glorot_uniform((120, 25, 4)), 0, 0.1, 0.03**0.5),
    "glorot_normal": draws(lambda x: ops.glorot_normal((200, 60), mode="fan_out"), 0, 0.1),
    "multinomial": case(lambda x: ops.multinomial(x, 3001), formulas.softmax, real(N, 5), order=0, summary=frequencies, tolerance=0.05),
    "dropout": dropped(lambda x: ops.dropout(x, 0.3), WIDE, 0.3),
    "drop_path": dropped(lambda x: ops.drop_path(x.transpose((1, 0, 2)), 0.25).transpose((1, 0, 2)), Input((N, 4001, 2), 1, 2), 0.25, (0, 2)),
    "drop_block": dropped(lambda x: ops.drop_block(x, 0.1, 3), Input((N, 201, H, W), 1, 2), 0.095),
}
# fmt: on
