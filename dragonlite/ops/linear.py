"""Dense layers, and scales and biases for channels."""

from __future__ import annotations

from dragonlite.core.sizes import Shape, product
from dragonlite.errors import ShapeError
from dragonlite.graph.checks import graph_function
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.requirements import require_equal, require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import flatten, per_channel
from dragonlite.ops.sizing import channels_on_axis, outputs_of, require_outputs, sizes


@sizes(bias=channels_on_axis)
@graph_function
def bias_add(x: Tensor, bias: Tensor, axis: int = 1) -> Tensor:
    return x + per_channel(bias, x, normalize_axis(axis, x.ndim), "the bias")


def _matrix_for(x: Tensor, axis: int, num_output: int | None) -> Shape:
    return outputs_of(num_output), flatten(x, axis).shape[-1]


@sizes(w=_matrix_for, bias=lambda w: w.shape[:1])
@graph_function
def fully_connected(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    axis: int = 1,
    *,
    num_output: int | None = None,
) -> Tensor:
    """`x`, flattened from `axis` on, times (outputs, inputs) weights."""
    if w.ndim != 2:
        raise ShapeError(f"the weights have shape {w.shape}, not (outputs, inputs)")
    require_outputs(w.shape[0], num_output)
    rows = flatten(x, axis)
    message = "the input of shape {} has {} values in each row, but weights of shape {} take {}"
    details = x.shape, rows.shape[-1], w.shape, w.shape[1]
    fix = "give weights of shape (outputs, inputs)"
    require_equal(rows.shape[-1], w.shape[1], message, *details, fix=fix)
    y = rows @ w.T
    return y if bias is None else bias_add(y, bias, -1)


@sizes(scale=channels_on_axis, bias=lambda scale: scale.shape)
@graph_function
def affine(x: Tensor, scale: Tensor, bias: Tensor | None = None, axis: int = 1) -> Tensor:
    """`x * scale + bias`, where the axes of both lie along those of `x` from `axis` on."""
    axis = normalize_axis(axis, x.ndim)

    def aligned(values: Tensor, name: str) -> Tensor:
        message = f"the {name} of shape {{}} does not fit shape {{}} at axis {axis}"
        covered = x.shape[axis : axis + values.ndim]
        require_same_shape(values.shape, covered, message, values.shape, x.shape)
        return values.reshape(values.shape + (1,) * (x.ndim - axis - values.ndim))

    y = x * aligned(scale, "scale")
    return y if bias is None else y + aligned(bias, "bias")


@graph_function
def gram_matrix(x: Tensor, axis: int = 1) -> Tensor:
    """The inner products of every two channels: (N, C, ...) becomes (N, C, C)."""
    axis = normalize_axis(axis, x.ndim)
    rows = x.reshape((*x.shape[: axis + 1], product(x.shape[axis + 1 :])))
    return rows @ rows.transpose((*range(axis), axis + 1, axis))
