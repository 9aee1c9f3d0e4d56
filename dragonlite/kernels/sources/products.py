"""Plain kernels for matrix products and convolutions, for the cases that no tuned kernel takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dragonlite.core.sizes import Dim, ceil_div
from dragonlite.graph.op import Op
from dragonlite.graph.primitives import convolution
from dragonlite.graph.primitives.matmul import MatrixProduct
from dragonlite.graph.primitives.window import Window
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.sources.parts import accumulator, both, box, masked, under_window
from dragonlite.kernels.sources.registry import source
from dragonlite.kernels.values import Index, Value, fma, least, most


@source(MatrixProduct)
def matmul(k: Kernel, op: Op, index: Sequence[Value], a: Operand, b: Operand) -> Value:
    *batch, row, column = index
    total = accumulator(k, index, 0, a.dtype)
    for i in k.loop(a.shape[-1]):
        total.set(fma(a[[*batch, row, i]], b[[*batch, i, column]], total.get()))
    return total.get()


def _group_start(channel: Value, per_group: Dim, other_per_group: Dim, groups: int) -> Index:
    """The first channel on the other side of the convolution in `channel`'s group."""
    return 0 if groups == 1 else channel // per_group * other_per_group


@source(convolution.Conv)
def convolve(
    k: Kernel, op: convolution.Conv, index: Sequence[Value], x: Operand, w: Operand
) -> Value:
    image, output, *out = index
    first = _group_start(output, w.shape[0] // op.groups, w.shape[1], op.groups)
    total = accumulator(k, index, 0, x.dtype)
    for tap in box(k, op.window.kernel, unroll=w.shape[1] == 1):
        pixel, inside = under_window(op.window, out, tap, x.shape[2:], k, overhangs=False)
        for c in k.loop(w.shape[1]):
            seen = masked(inside, x[[image, first + c, *pixel]])
            total.set(fma(seen, w[[output, c, *tap]], total.get()))
    return total.get()


def _windows_over(
    k: Kernel, window: Window, pixel: Sequence[Value], count: Sequence[Dim], unroll: bool
) -> Iterator[tuple[list[Value], list[Index], Value | None]]:
    """Loops over the windows that might cover `pixel`: each window, its tap, and whether it does.

    Without dilation only one tap in each stride can, so upsampling by 32 visits 4 taps, not 4096.
    """
    axes = list(zip(window.kernel, window.stride, window.dilation, strict=True))
    steps = [ceil_div(kernel, stride) if gap == 1 else kernel for kernel, stride, gap in axes]
    for step in box(k, steps, unroll):
        out, taps, hit = [], [], None
        for axis, (kernel, stride, gap) in enumerate(axes):
            shifted, tap = pixel[axis] + window.pad[axis], step[axis]
            if gap == 1 and stride != 1:
                tap = shifted % stride + tap * stride
                hit = both(hit, k.value(tap) < kernel)
                tap = least(tap, kernel - 1)
            start = shifted - tap * gap
            nearest = least(most(start, 0) // stride, count[axis] - 1)
            hit = both(hit, start.equal(nearest * stride))
            out.append(nearest)
            taps.append(tap)
        yield out, taps, hit


@source(convolution.ConvDataGrad)
def conv_data_grad(
    k: Kernel, op: convolution.ConvDataGrad, index: Sequence[Value], dy: Operand, w: Operand
) -> Value:
    image, channel, *pixel = index
    window, outputs = op.window, w.shape[0] // op.groups
    first = _group_start(channel, w.shape[1], outputs, op.groups)
    c = channel if op.groups == 1 else channel % w.shape[1]
    total = accumulator(k, index, 0, dy.dtype)
    for out, tap, hit in _windows_over(k, window, pixel, dy.shape[2:], unroll=outputs == 1):
        for output in k.loop(outputs):
            gradient, weight = dy[[image, first + output, *out]], w[[first + output, c, *tap]]
            total.set(fma(masked(hit, gradient), masked(hit, weight), total.get()))
    return total.get()


@source(convolution.ConvFilterGrad)
def conv_filter_grad(
    k: Kernel, op: convolution.ConvFilterGrad, index: Sequence[Value], x: Operand, dy: Operand
) -> Value:
    output, c, *tap = index
    first = _group_start(output, dy.shape[1] // op.groups, x.shape[1] // op.groups, op.groups)
    total = accumulator(k, index, 0, x.dtype)
    for image in k.loop(x.shape[0]):
        part = accumulator(k, index, 0, x.dtype)  # short sums lose fewer digits
        for out in box(k, dy.shape[2:], unroll=False):
            pixel, inside = under_window(op.window, out, tap, x.shape[2:], k, overhangs=False)
            seen = masked(inside, x[[image, first + c, *pixel]])
            part.set(fma(seen, dy[[image, output, *out]], part.get()))
        total.set(total.get() + part.get())
    return total.get()
