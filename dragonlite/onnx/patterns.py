"""Recognises GELU and normalisations that an exporter has written out as arithmetic.

Attention is not here, since the compiler recognises that in any graph.
"""

from __future__ import annotations

import math

from dragonlite import ops
from dragonlite.core.dtypes import is_float
from dragonlite.core.sizes import product
from dragonlite.graph.primitives.activation import Tanh
from dragonlite.graph.primitives.arithmetic import Erf, FixedPower, Sqrt
from dragonlite.graph.primitives.elementwise import Add, Divide, Identity, Multiply, Subtract
from dragonlite.graph.primitives.reduce import Sum
from dragonlite.graph.primitives.views import Broadcast, Full, Reshape, number_in
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.norm import standardize
from dragonlite.ops.special import GELU_CUBIC

# Exporters write their formulas' numbers in float32, or with fewer digits still.
_CLOSE = 1e-4


def _bare(x: Tensor) -> Tensor:
    """`x` without the identities, broadcasts and reshapes of a scalar that lead to it."""
    while isinstance(x.op, Identity | Broadcast) or (isinstance(x.op, Reshape) and x.size == 1):
        x = x.inputs[0]
    return x


def _factors(x: Tensor, most: int) -> tuple[float, list[Tensor]]:
    """`x` as a number and the tensors that it multiplies, looking `most` products deep."""
    if (number := number_in(x)) is not None:
        return number, []
    if most and isinstance(x.op, Divide) and (divisor := number_in(x.inputs[1])):
        gain, factors = _factors(x.inputs[0], most - 1)
        return gain / divisor, factors
    if most and isinstance(x.op, Multiply):
        (a, first), (b, second) = (_factors(y, most - 1) for y in x.inputs)
        return a * b, first + second
    if isinstance(x.op, FixedPower) and x.op.exponent in (2, 3):
        return 1, [x.inputs[0]] * int(x.op.exponent)
    return 1, [x]


def _is_power(y: Tensor, gain: float, x: Tensor, exponent: int) -> bool:
    """Whether `y` is `gain * x ** exponent`."""
    found, factors = _factors(y, 3)
    return factors == [x] * exponent and math.isclose(found, gain, rel_tol=_CLOSE)


def _shifted(y: Tensor) -> tuple[Tensor, float] | None:
    """(x, c) if `y` is `x + c` for a number c, or else None."""
    for x, other in (y.inputs, y.inputs[::-1]) if isinstance(y.op, Add) else ():
        if (number := number_in(other)) is not None:
            return x, number
    return None


def _gelu(y: Tensor) -> Tensor | None:
    gain, factors = _factors(y, 2)
    for x, gate in (factors, factors[::-1]) if gain == 0.5 and len(factors) == 2 else ():
        if (found := _shifted(gate)) is None or found[1] != 1 or x.shape != y.shape:
            continue
        curve = found[0]
        if isinstance(curve.op, Erf) and _is_power(curve.inputs[0], math.sqrt(0.5), x, 1):
            return ops.gelu(x)
        if isinstance(curve.op, Tanh):
            slope, inner = _factors(curve.inputs[0], 1)
            terms = inner[0].inputs if len(inner) == 1 and isinstance(inner[0].op, Add) else ()
            cubic = x in terms and _is_power(terms[terms[0] is x], GELU_CUBIC, x, 3)
            if cubic and math.isclose(slope, math.sqrt(2 / math.pi), rel_tol=_CLOSE):
                return ops.gelu(x, "tanh")
    return None


def _averaged(mean: Tensor) -> tuple[Tensor, tuple[int, ...]] | None:
    """(x, axes) if `mean` is `x.mean(axes, keepdims=True)`, or else None."""
    if not isinstance((mean := _bare(mean)).op, Divide):
        return None
    total, count = mean.inputs[0], _bare(mean.inputs[1]).op
    if not (isinstance(total.op, Sum) and isinstance(count, Full)):
        return None
    x, axes = total.inputs[0], total.op.axes
    return (x, axes) if count.value == product(x.shape[axis] for axis in axes) else None


def _standardized(y: Tensor) -> Tensor | None:
    """`y` as one operator if it is `(x - mean) / sqrt(variance + eps)`, or else None."""
    if not (isinstance(y.op, Divide) and isinstance(y.inputs[0].op, Subtract)):
        return None
    centred, deviation = y.inputs[0], _bare(y.inputs[1])
    shifted = _shifted(deviation.inputs[0]) if isinstance(deviation.op, Sqrt) else None
    mean, variance = _averaged(centred.inputs[1]), shifted and _averaged(shifted[0])
    if not (shifted and mean and variance) or mean != (centred.inputs[0], variance[1]):
        return None
    return standardize(*mean, shifted[1]).y if _is_power(variance[0], 1, centred, 2) else None


def recognised(y: Tensor) -> Tensor:
    """`y` as one operator if it is the result of a known formula, or else `y` itself."""
    found = (rule(y) for rule in (_gelu, _standardized) if is_float(y.dtype))
    return next((x for x in found if x is not None), y)
