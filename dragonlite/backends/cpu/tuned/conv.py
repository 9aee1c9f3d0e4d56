"""Direct convolution in its three passes, as products that read the channels-last images in place.

Any size, stride, padding, dilation and grouping runs here.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dragonlite.backends.cpu.dots import Dot
from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tuned.factors import LeftFactor, dot_for, left_words, right_words
from dragonlite.backends.cpu.tuned.sums import fill_with_zeros, summed_parts
from dragonlite.backends.cpu.tuned.sweep import MOST_TILES, Sweep
from dragonlite.backends.cpu.tuned.tile import (
    LINE,
    Ahead,
    Tile,
    fetching,
    fetching_rows,
    sparingly,
    steps_of,
)
from dragonlite.compiler.lowered import Interleave, Order, arranged, channels_last
from dragonlite.core.dtypes import FLOAT32, INT64
from dragonlite.core.sizes import (
    Dim,
    Shape,
    ceil_div,
    clamp,
    constant_shape,
    example,
    larger,
    product,
    round_up,
)
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.convolution import Conv, ConvDataGrad, ConvFilterGrad, ConvPass
from dragonlite.graph.primitives.views import Pad
from dragonlite.graph.primitives.window import Window
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body, Place
from dragonlite.kernels.language import Kernel, Pointer
from dragonlite.kernels.lowering import images
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.values import Index, Value, least, most, select, unravel
from dragonlite.ops.convolution import zero_padded

# Pixels whose gradients a filter-gradient task keeps in the first-level cache.
_BLOCK_PIXELS = 96
# Floats of sums that a task may keep in the second-level cache.
_SUMS_BUDGET = 32768
# A result of more floats than this is fetched before it is written.
_CACHED_RESULT = 1 << 17
# The most channels of an image that is not worth turning channels last.
_PLANAR_CHANNELS = 4


@dataclass(frozen=True)
class DirectPass(Tiled):
    tile: Tile
    window: Window
    #: (groups, outputs in each, channels in each). An axis that is summed over counts words.
    filters: tuple[int, int, int]
    tasks: int
    narrows_result = True

    def order(self, ndim: int) -> Order:
        return channels_last(ndim)

    def corners(
        self, k: Kernel, table: Pointer, x: Operand, out: Shape, first: Index, count: Index
    ) -> None:
        """Fill `table` with the offsets in `x` of the windows of `count` output pixels."""
        (stride_y, stride_x), (image_step, _, row_step, pixel_step) = self.window.stride, x.strides
        start = unravel(k.value(first), [x.shape[0], *out])
        image, row, column = (k.variable(i) for i in start)
        done = k.variable(k.value(0))
        for _ in k.loop(ceil_div_index(start[2] + count, out[1])):
            corner = image.get() * image_step + row.get() * (stride_y * row_step)
            left, filled = column.get(), done.get()
            run = least(out[1] - left, count - filled)
            for i in k.loop(run):
                table[filled + i] = corner + (left + i) * (stride_x * pixel_step)
            wraps = row.get().equal(out[0] - 1)
            image.set(select(wraps, image.get() + 1, image.get()))
            row.set(select(wraps, 0, row.get() + 1))
            column.set(0)
            done.set(filled + run)


def ceil_div_index(dividend: Index, divisor: Dim) -> Index:
    return (dividend + divisor - 1) // divisor


@dataclass(frozen=True)
class DirectForward(DirectPass):
    """The forward kernel. A tile's rows are output pixels, and its columns are filters.

    It takes padded images, and filters packed as (group, panel, r, s, c). With planar images, the
    filters are (group, panel, c, r, s).
    """

    out: Shape
    sweep: Sweep
    planar: bool
    #: Whether a tile leaves out the taps that see only zeros, as most do in a wide dilation.
    skips: bool

    def infer(self, x: Tensor, w: Tensor) -> Spec:
        return Spec((x.shape[0], self.filters[0] * self.filters[1], *self.out), self.tile.dot.total)

    def emit(self, body: Body, x: Operand, w: Operand) -> None:
        k, tile, sweep = body.k, self.tile, self.sweep
        groups, outputs, _ = self.filters
        pixels, each = body.span((0, 2, 3)), sweep.tiles * tile.rows
        bands, sheets = ceil_div(pixels.count, each), tile.panels(outputs) // sweep.panels
        # Neighbouring tasks go to one thread.
        if sweep.by_band:
            band, group, sheet = k.split_tasks(bands, groups, sheets)
        else:
            group, sheet, band = k.split_tasks(groups, sheets, bands)
        first = band * each
        self._emit_band(body, x, w, (first, least(pixels.count - first, each)), group, sheet)

    def emit_rows(self, body: Body, start: Index, stop: Index, x: Operand, w: Operand) -> None:
        """Emit rows `start` to `stop` of the result, counted through all images, for a chain."""
        k, each, width = body.k, MOST_TILES * self.tile.rows, self.out[1]
        for first in k.loop(start * width, stop * width, each):
            for group in k.loop(self.filters[0]):
                for sheet in k.loop(self.tile.panels(self.filters[1]) // self.sweep.panels):
                    band = first, least(stop * width - first, each)
                    self._emit_band(body, x, w, band, group, sheet)

    def _emit_band(
        self,
        body: Body,
        x: Operand,
        w: Operand,
        band: tuple[Index, Index],
        group: Index,
        sheet: Index,
    ) -> None:
        """Emit one sheet of filters for a `band` of pixels, given as its first pixel and count."""
        k, tile, sweep, (first, count) = body.k, self.tile, self.sweep, band
        pixels, (_, outputs, channels) = body.span((0, 2, 3)), self.filters
        table = k.scratch(MOST_TILES * tile.rows, INT64)
        block = k.scratch(tile.rows * tile.width, tile.dot.total)
        self.corners(k, table, x, self.out, first, count)
        source = x.pointer + group * channels * x.strides[1]
        for top in k.loop(0, count, tile.rows):
            rows = [source + table[least(top + i, count - 1)] for i in range(tile.rows)]
            taps = self._taps(k, x, first + top)
            for number in k.loop(sweep.panels):
                panel = sheet * sweep.panels + number
                weights = w.pointer + w.offset([group, panel, 0, 0, 0, 0])
                corner = first + top, group * outputs + panel * tile.width

                def place(row: Index, column: Index, corner: tuple[Index, Index] = corner) -> Place:
                    return {**pixels.place(k.value(corner[0] + row)), 1: column + corner[1]}

                if example(product(body.shape)) > _CACHED_RESULT:
                    for row in k.loop(tile.rows):
                        for column in range(0, tile.width, LINE):
                            body.prefetch(place(row, column))
                ahead = [self._next_sheet(weights, top)] if sweep.heavy else []
                for columns in self._widths(k, panel):
                    part, steps = tile.narrower(columns), self._steps(k, x, taps)
                    sums = part.multiply(k, rows, weights, steps, ahead=ahead, pitch=tile.width)
                    part.store(k, block, sums)
                    part.finish(
                        k,
                        block,
                        least(count - top, tile.rows),
                        columns,
                        lambda row, column, value: body.run(place(row, column), value),
                    )

    def _widths(self, k: Kernel, panel: Index) -> Iterator[int]:
        """A branch for a full panel, and one for a last panel with fewer columns."""
        full, rest = divmod(self.filters[1], self.tile.width)
        if not (full and rest):
            yield rest or self.tile.width
            return
        with k.when(k.value(panel) < full):
            yield self.tile.width
        with k.when(k.value(panel) >= full):
            yield rest

    def _next_sheet(self, panel: Pointer, top: Index) -> Ahead:
        """Prefetches of the next sheet. Each tile of a band takes a share: a burst would stall."""
        tile, depth = self.tile, self.filters[2] * product(self.window.kernel)
        pitch = ceil_div(tile.width, self.sweep.tiles)
        share = panel + (self.sweep.panels * tile.width + top // tile.rows * pitch) * depth
        close = example(pitch) * self._unrolled <= LINE
        return sparingly(fetching(share, pitch), self._unrolled if close else 1)

    @property
    def _unrolled(self) -> int:
        """Steps in a turn of the innermost loop. A small tile needs more to hide the counting."""
        return 4 if self.tile.rows * self.tile.vectors <= 12 else 2

    def _taps(self, k: Kernel, x: Operand, first: Index) -> list[tuple[Index, Index]]:
        """Along each axis, the range of the taps for a tile that starts at this output pixel."""
        window, sizes = self.window, [x.shape[0], *self.out]
        if not self.skips:
            return [(0, length) for length in window.kernel]
        starts, ends = (unravel(k.value(first + i), sizes) for i in (0, self.tile.rows - 1))
        ranges, together = [], starts[0].equal(ends[0])
        for axis, (start, end) in enumerate(zip(starts[1:], ends[1:], strict=True)):
            low, high = select(together, start, 0), select(together, end, self.out[axis] - 1)
            edges = (window.pad[axis], high), (x.shape[2 + axis] - window.pad[axis], low)
            since, until = (
                ceil_div_index(most(edge - i * window.stride[axis], 0), window.dilation[axis])
                for edge, i in edges
            )
            ranges.append((since, least(until, window.kernel[axis])))
            together = together & start.equal(end)
        return ranges

    def _steps(
        self, k: Kernel, x: Operand, taps: list[tuple[Index, Index]]
    ) -> Iterator[tuple[Index, Index]]:
        """A loop over the terms of the sum: each one's offset in `x`, and its line of the panel."""
        (height, width), (gap_y, gap_x) = self.window.kernel, self.window.dilation
        groups, _, run = self.filters
        if self.planar:
            for c in k.loop(run):
                for r in k.loop(height):
                    offset, line = c * x.strides[1] + r * gap_y * x.strides[2], c * height + r
                    for s in steps_of(k, width):
                        yield offset + s * gap_x, line * width + s
            return
        if groups == 1 and gap_x == 1:  # a row of the window is one run, however few channels
            run, width, taps = run * constant_shape((width,))[0], 1, [taps[0], (0, 1)]
        for r in k.loop(*taps[0]):
            for s in k.loop(*taps[1]):
                offset, line = (
                    r * gap_y * x.strides[2] + s * gap_x * x.strides[3],
                    (r * width + s) * run,
                )
                for c in steps_of(k, run, self._unrolled):
                    yield offset + c, line + c


@dataclass(frozen=True)
class DirectDataGrad(DirectPass):
    """The input's gradient: each pixel of dy times a row of the filters, added onto a band.

    Nothing is multiplied by padding or by the gaps of a stride. Rows are output pixels, columns
    are (s, c), and filters are (group, r, s if dilated, panel, k).
    """

    size: Shape
    precision: str | None

    @property
    def columns(self) -> Dim:
        """The columns that are not a panel's padding."""
        return self.filters[2] * (self.window.kernel[1] if self.window.dilation[1] == 1 else 1)

    def infer(self, dy: Tensor, w: Tensor) -> Spec:
        return Spec((dy.shape[0], self.filters[0] * self.filters[2], *self.size), FLOAT32)

    def emit(self, body: Body, dy: Operand, w: Operand) -> None:
        k, tile, window = body.k, self.tile, self.window
        groups, outputs, channels = self.filters
        (height, width), (batch, _, out_height, out_width) = self.size, dy.shape
        line = (width + 2 * window.pad[1]) * channels
        bands = larger(
            ceil_div(height * line, _SUMS_BUDGET), ceil_div(self.tasks, larger(batch * groups, 1))
        )
        each = ceil_div(height, clamp(bands, 1, height))
        image, band, group = k.split_tasks(batch, ceil_div(height, each), groups)
        top = k.value(band * each)
        bottom = least(top + each, height)

        # The last panel's zeros spill past a row, and spare rows of a tile go to the very end.
        spill = w.shape[3] * tile.width + window.span(1) * channels
        sums, table = k.scratch(each * line + spill), k.scratch(each * out_width + tile.rows, INT64)
        fill_with_zeros(k, sums, (bottom - top) * line)

        for r in k.loop(window.kernel[0]):
            # The output rows whose row r of the window falls in this band.
            shift = window.pad[0] - r * window.dilation[0]
            first = ceil_div_index(most(top + shift, 0), window.stride[0])
            stop = least(ceil_div_index(most(bottom + shift, 0), window.stride[0]), out_height)
            count = most(stop - first, 0) * out_width
            for row in k.loop(first, stop):
                target = (row * window.stride[0] - shift - top) * line
                for i in k.loop(out_width):
                    table[(row - first) * out_width + i] = target + i * (
                        window.stride[1] * channels
                    )
            for i in range(tile.rows):
                table[count + i] = each * line
            source = dy.pointer + dy.offset([image, group * outputs, first, 0])
            for s in k.loop(w.shape[2]):
                for panel in k.loop(w.shape[3]):
                    weights = w.pointer + w.offset([group, r, s, panel, 0, 0])
                    onto = sums + (s * window.dilation[1] * channels + panel * tile.width)
                    wanted = tile.columns_in(panel, self.columns)
                    self._add_products(k, source, weights, onto, table, count, wanted)

        pixels = body.span((0, 2, 3))
        for row in k.loop(top, bottom):
            for i in k.loop(width):
                place = pixels.place(k.value((image * height + row) * width + i))
                done = sums + ((row - top) * line + (i + window.pad[1]) * channels)
                for c in k.vectors(channels):
                    body.run({**place, 1: c + group * channels}, done[c])

    def _add_products(
        self,
        k: Kernel,
        source: Pointer,
        weights: Pointer,
        onto: Pointer,
        table: Pointer,
        count: Index,
        columns: Index,
    ) -> None:
        """Add the products of `count` pixels with the first `columns` of one panel."""
        tile, (groups, outputs, _) = self.tile, self.filters
        for top in k.loop(0, count, tile.rows):
            rows = [
                source + least(top + i, count - 1) * (groups * outputs) for i in range(tile.rows)
            ]
            products = tile.multiply(k, rows, weights, ((i, i) for i in steps_of(k, outputs)))
            if self.precision == "exact":
                # Zero times NaN is NaN, which the padding would add to pixels beyond the window.
                products = tile.cleared_from(k, columns, products)
            for i, line in enumerate(products):
                target = onto + table[top + i]
                tile.store(
                    k, target, [[a + b for a, b in zip(tile.line(k, target, 0), line, strict=True)]]
                )


class DirectFilterGrad(DirectPass):
    """The filters' gradient, as (parts, group, tap, k) to be summed over the parts.

    A tile's rows are taps (r, s, c), and its columns are filters. The input is padded. Each part
    covers a share of the pixels, so the order of sums is fixed.
    """

    def order(self, ndim: int) -> Order:
        return tuple(range(ndim))

    @property
    def taps(self) -> int:
        return constant_shape((self.filters[2] * product(self.window.kernel),))[0]

    @property
    def taps_each(self) -> Dim:
        bands = ceil_div(self.taps * self.tile.width, _SUMS_BUDGET)
        return round_up(ceil_div(self.taps, bands), self.tile.rows)

    def infer(self, x: Tensor, dy: Tensor) -> Spec:
        groups, outputs, _ = self.filters
        pieces = groups * self.tile.panels(outputs) * ceil_div(self.taps, self.taps_each)
        blocks = ceil_div(dy.shape[0] * product(dy.shape[2:]), _BLOCK_PIXELS)
        parts = clamp(blocks, 1, ceil_div(self.tasks, pieces))
        return Spec((parts, groups, self.taps, outputs), FLOAT32)

    def emit(self, body: Body, x: Operand, dy: Operand) -> None:
        k, tile, each = body.k, self.tile, self.taps_each
        parts, groups, taps, outputs = body.shape
        pixels = dy.shape[0] * product(dy.shape[2:])
        part, group, panel, band = k.split_tasks(
            parts, groups, tile.panels(outputs), ceil_div(taps, each)
        )
        first_tap, columns = band * each, tile.columns_in(panel, outputs)
        tap_count = least(taps - first_tap, each)

        table, tap_offsets = k.scratch(_BLOCK_PIXELS, INT64), k.scratch(each, INT64)
        grads = k.scratch(_BLOCK_PIXELS * tile.width, tile.dot.word)
        sums = k.scratch(each * tile.width)
        for i in k.loop(each):
            tap = k.value(least(first_tap + i, taps - 1))
            r, s, c = unravel(tap, [*self.window.kernel, self.filters[2]])
            gap_y, gap_x = self.window.dilation
            tap_offsets[i] = x.offset([0, c + group * self.filters[2], r * gap_y, s * gap_x])
        fill_with_zeros(k, sums, each * tile.width)

        source = dy.pointer + (group * outputs + panel * tile.width)
        share = ceil_div(pixels, parts)
        stop = least((part + 1) * share, pixels)
        for first in k.loop(part * share, stop, _BLOCK_PIXELS):
            count = least(stop - first, _BLOCK_PIXELS)
            self.corners(k, table, x, dy.shape[2:], first, count)
            for i in k.loop(count):
                for column in k.vectors(columns):
                    (grads + i * tile.width)[column] = (source + (first + i) * (groups * outputs))[
                        column
                    ]
            for top in k.loop(0, tap_count, tile.rows):
                rows = [x.pointer + tap_offsets[top + i] for i in range(tile.rows)]
                block = sums + top * tile.width
                steps = ((table[i], i) for i in k.loop(count))
                # Fetch the gradients of the next block, and the input under later taps.
                across = least(top // tile.rows, tile.vectors - 1) * tile.lanes
                upcoming = source + ((first + _BLOCK_PIXELS) * (groups * outputs) + across)
                later = x.pointer + tap_offsets[least(top + 3 * tile.rows, tap_count - 1)]
                ahead = [fetching(upcoming, groups * outputs), fetching_rows(later)]
                tile.store(k, block, tile.multiply(k, rows, grads, steps, block, ahead))

        def use(row: Index, column: Value, value: Value) -> None:
            body.run({0: part, 1: group, 2: first_tap + row, 3: column + panel * tile.width}, value)

        tile.finish(k, sums, tap_count, columns, use)


def tiled_filters(op: ConvPass, x: Tensor, w_shape: Shape) -> tuple[int, int, int] | None:
    """(groups, outputs in each, channels in each), or None if the direct kernels do not apply."""
    total, channels = w_shape[:2]
    if x.dtype != FLOAT32 or op.window.rank != 2:
        return None
    assert isinstance(total, int) and isinstance(channels, int)
    depthwise = op.groups > 1 and total == op.groups and channels == 1
    return None if depthwise else (op.groups, total // op.groups, channels)


def is_planar(filters: tuple[int, int, int]) -> bool:
    """Whether the images are read channels first, as they come, since they have so few."""
    return filters[0] * filters[2] <= _PLANAR_CHANNELS


def _laid_out(x: Tensor, planar: bool) -> Tensor:
    return arranged(x) if planar else images(x)


def _channel_words(dot: Dot, x: Tensor, groups: int, planar: bool = False) -> Tensor:
    """Images with their channels in words, of which no two groups share one."""
    x, (batch, channels, *size) = _laid_out(x, planar), x.shape
    if groups == 1 or (channels // groups) % dot.depth == 0:
        return _laid_out(left_words(dot, x, 1), planar)
    words = left_words(dot, x.reshape((batch, groups, channels // groups, *size)), 2)
    return _laid_out(words.reshape((batch, groups * words.shape[2], *size)), planar)


def lower_forward(machine: Machine, op: Conv, x: Tensor, w: Tensor) -> Tensor | None:
    if not (filters := tiled_filters(op, x, w.shape)):
        return None
    dot, planar, out = dot_for(machine, op), is_planar(filters), op(x, w).shape[2:]
    weights = right_words(dot, w.reshape((*filters, *op.window.kernel)), 2)
    filters = filters[0], filters[1], example(weights.shape[2])
    pixels, depth = x.shape[0] * product(out), example(product(weights.shape[2:]))
    tile = Tile.choose(machine, filters[1], pixels, dot=dot, trims=True)
    heavy = example(w.size) > example(x.size)
    sweep = Sweep.choose(machine, tile, pixels, (*filters[:2], depth), heavy)
    packed = tile.packed(weights, 1, (0, 1, 3, 4, 5, 2) if planar else (0, 1, 4, 5, 3, 2))
    left = LeftFactor.of(dot, x)
    padded = left.padded(_channel_words(dot, left.terms, op.groups, planar), op.window.pad)
    margins = zip(op.window.pad, out, strict=True)
    skips = not left.zero and any(example(pad) * 4 >= max(example(n), 16) for pad, n in margins)
    forward = DirectForward(tile, op.window, filters, machine.tasks, out, sweep, planar, skips)
    return left.finished(forward(_laid_out(padded, planar), packed), w, 0)


def lower_data_grad(machine: Machine, op: ConvDataGrad, dy: Tensor, w: Tensor) -> Tensor | None:
    if not (filters := tiled_filters(op, dy, w.shape)):
        return None
    (groups, outputs, channels), (height, width) = filters, op.window.kernel
    if (height, width, *op.window.stride, *op.window.pad) == (1, 1, 1, 1, 0, 0):
        swapped = w.reshape(filters).transpose((0, 2, 1)).reshape((-1, outputs, 1, 1))
        return lower_forward(machine, op.forward, dy, swapped)
    apart, columns = (1, width * channels) if op.window.dilation[1] == 1 else (width, channels)
    tile = Tile.choose(machine, columns, dot=(dot := dot_for(machine, op)))
    weights = right_words(dot, w.reshape((groups, outputs, channels * height * width)), 1)
    filters = groups, example(weights.shape[1]), channels
    by_row = weights.reshape((*filters, height, width)).transpose((0, 3, 1, 4, 2))
    by_row = by_row.reshape((groups, height, filters[1], apart, columns))
    packed = tile.packed(by_row, 4, (0, 1, 3, 4, 2, 5))
    grad = DirectDataGrad(tile, op.window, filters, machine.tasks, op.size, op.precision)
    return grad(_channel_words(dot, dy, groups), packed)


def _pixel_words(dot: Dot, x: Tensor, window: Window, width: Dim) -> tuple[Tensor, Window]:
    """The padded images, and a window that slides over them a word of output pixels at a time.

    Each word holds what one tap sees from so many neighbours in a row, of which there are `width`.
    """
    if dot.depth == 1:
        return zero_padded(x, window.pad), window
    down, across = constant_shape(window.stride)
    count = (width - 1) * dot.depth * across + window.span(1)
    reach = larger(count + (dot.depth - 1) * across, x.shape[3] + window.pad[1])
    padding = Pad((0, 0, *window.pad), (*x.shape[:2], x.shape[2] + 2 * window.pad[0], reach))
    words = Interleave(dot.left, dot.word, 3, padding, count, 1, across)(x)
    return words, replace(window, stride=(down, across * dot.depth))


def lower_filter_grad(machine: Machine, op: ConvFilterGrad, x: Tensor, dy: Tensor) -> Tensor | None:
    shape = op(x, dy).shape
    if not (filters := tiled_filters(op, x, shape)):
        return None
    groups, outputs, channels = filters
    dot, planar = dot_for(machine, op), is_planar(filters)
    tile = Tile.choose(machine, outputs, product(shape[1:]), dot=dot)
    grads = images(right_words(dot, images(dy), 3))
    padded, window = _pixel_words(dot, _laid_out(x, planar), op.window, grads.shape[3])
    parts = DirectFilterGrad(tile, window, filters, machine.tasks)(_laid_out(padded, planar), grads)
    by_tap = summed_parts(parts).reshape((groups, *op.window.kernel, channels, outputs))
    return by_tap.transpose((0, 4, 3, 1, 2)).reshape(shape)
