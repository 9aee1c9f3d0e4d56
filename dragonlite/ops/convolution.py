"""Convolution, transposed convolution and im2col, in any number of dimensions."""

from __future__ import annotations

from dataclasses import replace

from dragonlite.core.sizes import Dim, Shape, Size, ceil_div, constant_shape, larger, product
from dragonlite.errors import ShapeError
from dragonlite.graph.checks import graph_function, plain
from dragonlite.graph.primitives.convolution import (
    Conv,
    ConvDataGrad,
    convolved_size,
)
from dragonlite.graph.primitives.elementwise import common_dtype
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.primitives.views import Pad
from dragonlite.graph.primitives.window import Ints, Window, per_axis
from dragonlite.graph.requirements import require_at_least, require_equal
from dragonlite.graph.scopes import current_mode
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange, per_channel
from dragonlite.ops.settings import one_of, whole_number
from dragonlite.ops.sizing import channels_of, outputs_of, require_outputs, sizes, stated


def zero_padded(x: Tensor, pad: Shape) -> Tensor:
    size = (dim + 2 * margin for dim, margin in zip(x.shape[2:], pad, strict=True))
    return Pad((0, 0, *pad), (*x.shape[:2], *size))(x) if any(pad) else x


def _window(x: Tensor, w: Tensor, stride: Ints, pad: Ints, dilation: Ints, group: int) -> Window:
    if x.ndim < 2 or w.ndim != x.ndim:
        raise ShapeError(
            f"images of shape {x.shape} do not go with filters of shape {w.shape}",
            fix="give both two leading axes, then the same number of spatial axes",
        )
    if any(isinstance(dim, Size) or dim < 1 for dim in w.shape):
        raise ShapeError(f"filters need a fixed, non-empty shape, got {w.shape}")
    if group < 1 or constant_shape(w.shape)[0] % group:
        raise ShapeError(f"{w.shape[0]} filters cannot be split into {group} groups")
    return Window.of(w.shape[2:], stride, pad, dilation)


def padding_to_keep(size: Shape, window: Window) -> list[Dim]:
    """The total "same" padding for each axis, which makes the output size ceil(size / stride)."""
    return [
        larger((ceil_div(dim, step) - 1) * step + window.span(axis) - dim, 0)
        for axis, (dim, step) in enumerate(zip(size, window.stride, strict=True))
    ]


def padded_to_keep_size(x: Tensor, window: Window) -> tuple[Tensor, tuple[int, ...]]:
    """Split "same" padding: `x` with the uneven part applied, and the rest for the window."""
    totals = padding_to_keep(x.shape[2:], window)
    even = tuple(total // 2 if isinstance(total, int) else 0 for total in totals)
    rests = [total - 2 * each for total, each in zip(totals, even, strict=True)]
    starts = (0, 0, *(rest // 2 for rest in rests))
    shape = (*x.shape[:2], *(size + rest for size, rest in zip(x.shape[2:], rests, strict=True)))
    return x if shape == x.shape else Pad(starts, shape)(x), even


def _applied(op: Conv | ConvDataGrad, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """`op(x, w)` plus the bias, in the common float dtype and the current precision."""
    dtype = common_dtype([x, w], floating=True)
    x, w = x.astype(dtype), w.astype(dtype)
    op = replace(op, precision=current_mode().precision)
    if (missing := 2 - op.window.rank) > 0:
        # As an image of one row, a signal or a vector runs on the tuned 2-d kernels.
        ones, window, shape = (1,) * missing, op.window, op.result_shape(x.shape, w.shape)
        pad = (0,) * missing + window.pad
        window = Window(ones + window.kernel, ones + window.stride, pad, ones + window.dilation)
        if isinstance(op, ConvDataGrad):
            op = replace(op, size=ones + op.size)
        x, w = (t.reshape(t.shape[:2] + ones + t.shape[2:]) for t in (x, w))
        y = replace(op, window=window)(x, w).reshape(shape)
    else:
        y = op(x, w)
    return y if bias is None else y + per_channel(bias, y, 1, "the bias")


def _kernel_for(x: Tensor, kernel: Ints | None) -> Shape:
    return per_axis(plain(stated(kernel, "kernel")), x.ndim - 2, "the kernel size", 1)


def _filters_for(x: Tensor, group: int, num_output: int | None, kernel: Ints | None) -> Shape:
    inputs = channels_of(x)[0] // whole_number(group, "group", 1)
    return outputs_of(num_output), inputs, *_kernel_for(x, kernel)


def _transposed_for(x: Tensor, group: int, num_output: int | None, kernel: Ints | None) -> Shape:
    outputs = outputs_of(num_output) // whole_number(group, "group", 1)
    return *channels_of(x), outputs, *_kernel_for(x, kernel)


def _require_stated(w: Tensor, outputs: Dim, num_output: int | None, kernel: Ints | None) -> None:
    """Require the filters to agree with `num_output` and `kernel`, where those are given."""
    require_outputs(outputs, num_output)
    if kernel is not None and _kernel_for(w, kernel) != w.shape[2:]:
        message = f"the kernel is {kernel}, but the filters have shape {w.shape}"
        raise ShapeError(message, fix="leave it out")


@sizes(w=_filters_for, bias=lambda w: w.shape[:1])
@graph_function
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    pad: Ints | str = 0,
    dilation: Ints = 1,
    group: int = 1,
    *,
    num_output: int | None = None,
    kernel: Ints | None = None,
) -> Tensor:
    """Cross-correlate (N, C, ...) images with (K, C / group, ...) filters, in any dimension.

    A `pad` of "same" keeps each size, over the stride. An odd total puts its extra pixel last.
    """
    if isinstance(pad, str):
        one_of(pad, "pad", ("same", "valid"))
        x, pad = (
            padded_to_keep_size(x, _window(x, w, stride, 0, dilation, group))
            if pad == "same"
            else (x, 0)
        )
    window = _window(x, w, stride, pad, dilation, group)
    _require_stated(w, w.shape[0], num_output, kernel)
    return _applied(Conv(window, group), x, w, bias)


@sizes(w=_filters_for, bias=lambda w: w.shape[:1])
@graph_function
def conv2d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    pad: Ints | str = 0,
    dilation: Ints = 1,
    group: int = 1,
    *,
    num_output: int | None = None,
    kernel: Ints | None = None,
) -> Tensor:
    """Cross-correlate (N, C, H, W) images with (K, C / group, R, S) filters."""
    if x.ndim != 4 or w.ndim != 4:
        raise ShapeError(
            f"conv2d needs images and filters with 4 axes, got shapes {x.shape} and {w.shape}"
        )
    return conv(x, w, bias, stride, pad, dilation, group, num_output=num_output, kernel=kernel)


@sizes(w=_transposed_for, bias=lambda w, group: (w.shape[1] * group,))
@graph_function
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    pad: Ints = 0,
    dilation: Ints = 1,
    group: int = 1,
    *,
    num_output: int | None = None,
    kernel: Ints | None = None,
    output_padding: Ints = 0,
) -> Tensor:
    """The transpose of `conv`, from (N, C, ...) images with (C, K / group, ...) filters.

    A size n becomes (n - 1) * stride + (kernel - 1) * dilation + 1 - 2 * pad + output_padding.
    """
    window = _window(x, w, stride, pad, dilation, group)
    _require_stated(w, w.shape[1] * group, num_output, kernel)
    message = "the input of shape {} has {} channels, but the filters take {}"
    require_equal(x.shape[1], w.shape[0], message, x.shape, x.shape[1], w.shape[0])
    extra = per_axis(output_padding, window.rank, "output_padding", 0)
    if any(more >= step for more, step in zip(extra, constant_shape(window.stride), strict=True)):
        raise ShapeError(f"output_padding is {extra}", fix="keep it below the stride")
    size = tuple(
        (dim - 1) * window.stride[axis] + window.span(axis) - 2 * window.pad[axis] + extra[axis]
        for axis, dim in enumerate(x.shape[2:])
    )
    for dim in (*size, *x.shape[2:]):
        message = "with padding {}, the input of shape {} leaves no output"
        fix = "use a larger input or less padding, which is cut from the output"
        require_at_least(dim, 1, message, window.pad, x.shape, fix=fix)
    return _applied(ConvDataGrad(window, group, size), x, w, bias)


@graph_function
def im2col(x: Tensor, kernel: Ints, stride: Ints = 1, pad: Ints = 0, dilation: Ints = 1) -> Tensor:
    """What each window of `conv` sees, as (N, C * taps, ...). A channel's taps lie together."""
    rank = x.ndim - 2
    if rank < 1:
        raise ShapeError(f"im2col needs a batch, channels and a spatial axis, got shape {x.shape}")
    window = Window.of(per_axis(kernel, rank, "the kernel size", 1), stride, pad, dilation)
    out, seen = convolved_size(window, x.shape), zero_padded(x, window.pad)
    for axis in reversed(range(rank)):  # each becomes two: the tap and the window
        taps = along(arange(window.kernel[axis]), 0, 2) * window.dilation[axis]
        seen = take_unchecked(seen, taps + arange(out[axis]) * window.stride[axis], 2 + axis)
    by_tap = seen.transpose((0, 1, *range(2, seen.ndim, 2), *range(3, seen.ndim, 2)))
    return by_tap.reshape((x.shape[0], x.shape[1] * product(window.kernel), *out))
