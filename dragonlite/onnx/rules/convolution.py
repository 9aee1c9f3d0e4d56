"""Convolutions, to ONNX and from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dragonlite import ops
from dragonlite.core.sizes import Dim, Shape, constant_shape, product
from dragonlite.errors import ExportError, ShapeError
from dragonlite.graph.primitives.convolution import Conv, ConvDataGrad
from dragonlite.graph.primitives.gather import ScatterAdd
from dragonlite.graph.primitives.window import Window
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.reader import Node, reads
from dragonlite.onnx.rules.arrays import padded, sliced
from dragonlite.onnx.sizes import is_fixed
from dragonlite.onnx.writer import Writer, rule
from dragonlite.ops.array import along, arange
from dragonlite.ops.convolution import padding_to_keep


def sliding(window: Window) -> dict[str, Any]:
    """ONNX's attributes for the kernel and the strides of `window`, which must be constant."""
    if not is_fixed(window.kernel + window.stride + window.pad):
        message = "its window depends on the image's size, and ONNX's windows are fixed"
        raise ExportError(message, fix="export it for one size, with fixed_size=True")
    return {"kernel_shape": window.kernel, "strides": window.stride}


@rule(Conv)
def _conv(w: Writer, op: Conv, y: Tensor, x: Tensor, filters: Tensor) -> OnnxValue:
    window = op.window
    settings: dict[str, Any] = sliding(window) | {"dilations": window.dilation, "group": op.groups}
    return w.add("Conv", w[x], w[filters], pads=window.pad * 2, **settings)


def transposed(
    w: Writer,
    x: OnnxValue,
    filters: OnnxValue,
    window: Window,
    groups: int,
    before: Shape,
    after: Shape,
) -> OnnxValue:
    """A transposed convolution from images of spatial size `before` to those of size `after`."""
    settings: dict[str, Any] = sliding(window) | {"dilations": window.dilation, "group": groups}
    spare = tuple(
        after[i] + 2 * window.pad[i] - (before[i] - 1) * window.stride[i] - window.span(i)
        for i in range(window.rank)
    )
    if is_fixed(spare) and min(constant_shape(spare)) >= 0:
        settings |= {"output_padding": spare} if any(spare) else {}
        return w.add("ConvTranspose", x, filters, pads=window.pad * 2, **settings)
    most = tuple(stride - 1 for stride in window.stride)
    whole = w.add("ConvTranspose", x, filters, output_padding=most, **settings)
    return sliced(w, whole, dict(enumerate(zip(window.pad, after, strict=True), 2)))


@rule(ConvDataGrad)
def _conv_transpose(
    w: Writer, op: ConvDataGrad, y: Tensor, x: Tensor, filters: Tensor
) -> OnnxValue:
    return transposed(w, w[x], w[filters], op.window, op.groups, x.shape[2:], op.size)


def read_window(
    size: Shape,
    kernel_shape: Sequence[Dim],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> tuple[Window, list[tuple[Dim, Dim]]]:
    """From ONNX's attributes: a window with no padding, and each axis's (before, after) pads."""
    window, rank = Window.of(tuple(kernel_shape), strides or 1, 0, dilations or 1), len(size)
    if window.rank != rank or len(pads) not in (0, 2 * rank):
        raise ShapeError(
            f"its kernel of {kernel_shape} and pads of {pads} do not fit {rank} spatial axes"
        )
    if not auto_pad.startswith("SAME"):
        return window, list(zip(pads[:rank], pads[rank:], strict=True)) or [(0, 0)] * rank
    return window, [halves(total, auto_pad) for total in padding_to_keep(size, window)]


def halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    """`total` padding as (before, after). `auto_pad` says which side gets an odd element."""
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


@reads("Conv")
def read_conv(
    n: Node,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **settings: Any,
) -> Tensor:
    window, pads = read_window(x.shape[2:], w.shape[2:], **settings)
    even = [max(min(constant_shape(pair)), 0) if is_fixed(pair) else 0 for pair in pads]
    x = padded(
        x, [(before - each, after - each) for (before, after), each in zip(pads, even, strict=True)]
    )
    return ops.conv(x, w, bias, constant_shape(window.stride), even, window.dilation, group)


@reads("ConvTranspose")
def _read_conv_transpose(
    n: Node,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **settings: Any,
) -> Tensor:
    window, pads = read_window(size := x.shape[2:], w.shape[2:], **settings)
    strides, extra = constant_shape(window.stride), list(output_padding) or [0] * window.rank
    if output_shape or auto_pad.startswith("SAME"):
        wanted: Sequence[Dim] = output_shape[-window.rank :] or [
            dim * step for dim, step in zip(size, strides, strict=True)
        ]
        totals = [
            (size[i] - 1) * strides[i] + extra[i] + window.span(i) - wanted[i]
            for i in range(window.rank)
        ]
        pads = [
            (0, total) if isinstance(total, int) and total < 0 else halves(total, auto_pad)
            for total in totals
        ]
    if all(
        is_fixed(pair) and pair[0] == pair[1] and more < step
        for pair, more, step in zip(pads, extra, strides, strict=True)
    ):
        even = constant_shape(tuple(before for before, _ in pads))
        return ops.conv_transpose(
            x, w, bias, strides, even, window.dilation, group, output_padding=extra
        )
    y = ops.conv_transpose(x, w, None, strides, 0, window.dilation, group)
    y = padded(
        y, [(-before, more - after) for (before, after), more in zip(pads, extra, strict=True)]
    )
    return y if bias is None else ops.bias_add(y, bias)


@reads("Col2Im")
def _read_col2im(
    n: Node, columns: Tensor, image_shape: Tensor, block_shape: Tensor, **settings: Any
) -> Tensor:
    size = tuple(n.dims(image_shape))
    window, pads = read_window(size, n.numbers(block_shape), **settings)
    numbers = padded(arange(product(size)).reshape((1, 1, *size)) + 1, pads)  # the padding has 0
    places = ops.im2col(
        numbers, constant_shape(window.kernel), constant_shape(window.stride), 0, window.dilation
    )
    planes = (columns.shape[0], columns.shape[1] // product(window.kernel))
    sums = ScatterAdd(2, product(size) + 1)(
        columns.reshape((*planes, places.size)), along(places, 2, 3)
    )
    return sums[..., 1:].reshape((*planes, *size))
