"""Runs neighbouring layers in one kernel, so that the images between them stay in the cache.

A task takes a *band* of the last layer's rows. Each layer before computes just the rows that the
next one reads, into scratch memory. So a depthwise convolution feeds its 1x1 convolution directly,
and a cheap convolution feeds a depthwise one or a pooling, at the cost of a few repeated rows.
"""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, field

from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tuned.conv import DirectForward
from dragonlite.backends.cpu.tuned.depthwise import DepthwiseForward
from dragonlite.compiler.fusion import Group
from dragonlite.compiler.lowered import channels_last
from dragonlite.compiler.memory import nbytes
from dragonlite.compiler.plan import Plan
from dragonlite.core.dtypes import UINT8
from dragonlite.core.sizes import Dim, ceil_div, example, larger, product, round_up
from dragonlite.graph.primitives.pooling import AvgPool, MaxPool
from dragonlite.graph.primitives.window import Window
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.trace import statistics
from dragonlite.kernels.values import Index, least, most, unravel

# Fewer bytes than this stay in the cache between two kernels anyway.
_LEAST_BYTES = 2 << 20
# What a band's largest images may take, if no rows are repeated, and if some are.
_BAND_BYTES, _OVERLAPPING_BYTES = 96 << 10, 448 << 10
# Repeating a row costs more than storing it if each element has more products than this.
_MOST_REPEATED_PRODUCTS = 64
# The filters of all of a chain's layers must stay in the cache too.
_MOST_WEIGHTS = 1 << 16


@dataclass(eq=False)
class Chain(Group):
    """Groups that run in one kernel."""

    links: list[Group] = field(default_factory=list)

    def trace(self, plan: Plan, machine: Machine) -> Kernel:
        raise NotImplementedError


class LayerChain(Chain):
    def trace(self, plan: Plan, machine: Machine) -> Kernel:
        return _trace(plan, self.links, machine)


def _main(group: Group) -> Tensor | None:
    """The group's one convolution or pooling, if it can compute any band of rows; else None."""
    if group.loop or group.folds or len(group.sources) != 1 or len(group.shape) != 4:
        return None
    (node,) = group.sources
    if isinstance(op := node.op, DirectForward | DepthwiseForward):
        transposed = isinstance(op, DepthwiseForward) and op.transposed
        return None if transposed or example(node.inputs[1].size) > _MOST_WEIGHTS else node
    return node if isinstance(op, MaxPool | AvgPool) else None


def _window(group: Group) -> Window:
    op = group.sources[0].op
    assert isinstance(op, DirectForward | DepthwiseForward | MaxPool | AvgPool)
    return op.window


def _overlaps(group: Group) -> bool:
    """Whether the group's windows overlap vertically, so that bands need rows in common."""
    window = _window(group)
    return example(window.span(0)) > example(window.stride[0])


def _can_follow(plan: Plan, readers: Counter[Tensor], run: list[Group], group: Group) -> bool:
    """Whether `group` can join the chain `run`, and gains from it."""
    before, node = _main(run[-1]), _main(group)
    if before is None or node is None or len(run[-1].stored) != 1:
        return False
    (y,), x = run[-1].stored, node.inputs[0]
    written, read = plan.layout[y], plan.layout[x]
    private = y in plan.arena.tensors and readers[y] == 1 and read.base is y and read.whole
    alike = (x.shape[0], *x.shape[2:]) == (y.shape[0], *y.shape[2:])
    dense = all(view.is_dense(channels_last(4)) for view in (written, read))
    if not (private and alike and dense) or example(nbytes(y)) < _LEAST_BYTES:
        return False
    if isinstance(node.op, DirectForward):  # its padding would be a kernel of its own
        return isinstance(before.op, DepthwiseForward) and product(node.op.window.kernel) == 1
    if not isinstance(op := before.op, DirectForward) or len(run) > 1:
        return False
    products = op.filters[2] * example(product(op.window.kernel))
    return products <= _MOST_REPEATED_PRODUCTS or not _overlaps(group)


def gather_layers(plan: Plan) -> Plan:
    """`plan`, with each run of groups that gain from it as one `LayerChain`."""
    reads = (
        x
        for group in plan.groups
        for node in group.nodes
        for x in node.inputs
        if x not in group.nodes
    )
    readers = Counter(plan.layout[x].base for x in reads)
    runs: list[list[Group]] = []
    for group in plan.groups:
        if runs and _can_follow(plan, readers, runs[-1], group):
            runs[-1].append(group)
        else:
            runs.append([group])
    if len(runs) == len(plan.groups):
        return plan
    groups = [
        LayerChain(run[0].position, None, [x for y in run for x in y.nodes], run[-1].stored, run)
        if len(run) > 1
        else run[0]
        for run in runs
    ]
    return Plan.of(groups, plan.layout, plan.given, plan.ports, plan.overwrites)


def _row_bytes(group: Group) -> Dim:
    return group.shape[1] * group.shape[3] * group.stored[0].dtype.itemsize


def _heights(links: list[Group], last: Dim) -> list[Dim]:
    """The most rows of each link's result that are needed for `last` rows of the last link's."""
    heights = [last]
    for window in map(_window, links[:0:-1]):
        heights.insert(0, (heights[0] - 1) * window.stride[0] + window.span(0))
    return heights


def _band_height(links: list[Group], machine: Machine) -> Dim:
    batch, _, height, _ = links[-1].shape
    growth = [b - a for a, b in zip(_heights(links, 1), _heights(links, 2), strict=True)]
    each: Dim = 1
    for link, rows in zip(links[:-1], growth, strict=False):
        each = larger(each, rows * _row_bytes(link))
    room = _OVERLAPPING_BYTES if any(map(_overlaps, links[1:])) else _BAND_BYTES
    bands = ceil_div(height, larger(room // each, 1))
    bands = larger(bands, ceil_div(2 * machine.tasks, larger(batch, 1)))
    return larger(ceil_div(height, round_up(bands, machine.threads)), 1)


def _emit_rows(body: Body, start: Index, stop: Index) -> None:
    k, (node,), (batch, channels, height, width) = body.k, body.group.sources, body.shape
    if isinstance(node.op, DirectForward | DepthwiseForward):
        node.op.emit_rows(body, start, stop, *map(body.operand, node.inputs))
        return
    for row in k.loop(start, stop):
        image, y = unravel(k.value(row), [batch, height])
        for x in k.loop(width):
            for c in k.vectors(channels):
                body.run({0: image, 1: c, 2: y, 3: x})


def _trace(plan: Plan, links: list[Group], machine: Machine) -> Kernel:
    statistics.traced += 1
    k, each = Kernel(machine.processor), _band_height(links, machine)
    batch, _, height, _ = links[-1].shape
    image, band = k.split_tasks(batch, ceil_div(height, each))
    bands = [(band * each, least((band + 1) * each, height))]
    for before, link in reversed(list(itertools.pairwise(links))):
        window, (top, bottom) = _window(link), bands[0]
        margin = 0 if isinstance(link.sources[0].op, DirectForward) else window.pad[0]
        top, bottom = (row * window.stride[0] - margin for row in (top, bottom - 1))
        bands.insert(0, (most(top, 0), least(bottom + window.span(0), before.shape[2])))

    bodies = [Body(k, plan, link) for link in links]
    rows = [
        [image * x.shape[2] + row for row in band] for x, band in zip(links, bands, strict=True)
    ]
    held = zip(bodies, bodies[1:], _heights(links, each), rows, strict=False)
    for writer, reader, count, (first, _) in held:
        # The operands keep their indices, so their first element lies before the scratch memory.
        room = k.scratch(count * _row_bytes(writer.group), UINT8)
        origin = room + (0 - first * _row_bytes(writer.group))
        (y,), x = writer.group.stored, reader.group.sources[0].inputs[0]
        writer.operand(y).pointer = origin.view(y.dtype)
        reader.operand(x).pointer = origin.view(x.dtype)
    for body, (start, stop) in zip(bodies, rows, strict=True):
        _emit_rows(body, start, stop)
    return k
