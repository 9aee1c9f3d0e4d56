"""Single operators, each written for DragonLite and for PyTorch, at everyday and random shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from dragonlite import Tensor, ops

Shape = tuple[int, ...]


class Indices(NamedTuple):
    """An int64 input, with values below `limit`."""

    shape: Shape
    limit: int


@dataclass(frozen=True)
class Case:
    family: str
    settings: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    #: The operator takes these, and then the weights.
    inputs: list[Shape | Indices]
    weights: tuple[Shape, ...] = ()
    #: Whether the float inputs and the result are images, which may be stored channels last.
    images: bool = False
    differentiable: bool = True

    @property
    def name(self) -> str:
        first = self.inputs[0]
        shape = first.shape if isinstance(first, Indices) else first
        return f"{self.family} {'x'.join(map(str, shape))} {self.settings}".strip()


def _stated(**settings: object) -> str:
    return " ".join(f"{name}={value}".replace(" ", "") for name, value in settings.items())


def conv(x: Shape, outputs: int, kernel: int | Shape, transposed: bool = False, **window: Any):
    """`window` may have stride, pad, dilation and group. The default padding keeps the size."""
    rank, group = len(x) - 2, window.get("group", 1)
    kernels = (kernel,) * rank if isinstance(kernel, int) else kernel
    stride, dilation = window.get("stride", 1), window.get("dilation", 1)
    pad = window.get("pad", tuple((n - 1) // 2 * dilation for n in kernels))
    ours = ops.conv_transpose if transposed else ops.conv
    theirs = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    filters = (x[1], outputs // group) if transposed else (outputs, x[1] // group)
    return Case(
        "deconv" if transposed else "conv",
        f"to {outputs} {_stated(kernel=kernel, **window)}",
        lambda x, w, b: ours(x, w, b, stride, pad, dilation, group),
        lambda x, w, b: theirs(x, w, b, stride, pad, dilation=dilation, groups=group),
        [x],
        (filters + kernels, (outputs,)),
        images=True,
    )


def pool(kind: str, x: Shape, kernel: int | Shape | None, stride: int = 1, pad: int = 0) -> Case:
    ours, theirs = getattr(ops, f"{kind}_pool"), getattr(F, f"{kind}_pool{len(x) - 2}d")
    whole = getattr(F, f"adaptive_{kind}_pool{len(x) - 2}d")
    return Case(
        f"{kind}_pool",
        _stated(kernel=kernel, stride=stride, pad=pad) if kernel else "global",
        lambda x: ours(x, kernel, stride, pad, ceil_mode=False),
        lambda x: theirs(x, kernel, stride, pad) if kernel else whole(x, 1),
        [x],
        images=True,
    )


def dense(rows: int, depth: int, columns: int) -> Case:
    weights = (columns, depth), (columns,)
    return Case("dense", f"to {columns}", ops.fully_connected, F.linear, [(rows, depth)], weights)


def matmul(a: Shape, b: Shape) -> Case:
    settings = "by " + "x".join(map(str, b))
    return Case("matmul", settings, lambda a, b: a @ b, torch.matmul, [a, b])


def reduction(kind: str, x: Shape, axis: int | Shape | None) -> Case:
    theirs = torch.amax if kind == "max" else getattr(torch, kind)
    axes = tuple(range(len(x))) if axis is None and kind != "argmax" else axis
    return Case(
        kind,
        _stated(axis=axis),
        lambda x: getattr(ops, kind)(x, axis),
        lambda x: theirs(x, axes),
        [x],
        differentiable=kind != "argmax",
    )


def softmax(x: Shape, axis: int, kind: str = "softmax") -> Case:
    ours, theirs = getattr(ops, kind), getattr(F, kind)
    return Case(kind, _stated(axis=axis), lambda x: ours(x, axis), lambda x: theirs(x, axis), [x])


def resize(kind: str, x: Shape, size: Shape) -> Case:
    mode = "trilinear" if kind == "bilinear" and len(x) == 5 else kind
    return Case(
        f"resize_{kind}",
        _stated(size=size),
        lambda x: getattr(ops, f"resize_{kind}")(x, size),
        lambda x: F.interpolate(x, size, mode=mode),
        [x],
        images=True,
    )


def padding(mode: str, x: Shape, margin: int) -> Case:
    pads = [(0, 0), (0, 0), (margin, margin), (margin, margin)]
    return Case(
        "pad",
        _stated(mode=mode, margin=margin),
        lambda x: ops.pad(x, pads, mode),
        lambda x: F.pad(x, [margin] * 4, "replicate" if mode == "edge" else mode),
        [x],
        images=True,
    )


def take(x: Shape, count: int, axis: int) -> Case:
    return Case(
        "take",
        _stated(count=count, axis=axis),
        lambda x, i: ops.take(x, i, axis),
        lambda x, i: torch.index_select(x, axis, i),
        [x, Indices((count,), x[axis])],
    )


def take_along_axis(x: Shape, count: int, axis: int) -> Case:
    shape = tuple(count if a == axis else n for a, n in enumerate(x))
    return Case(
        "take_along_axis",
        _stated(count=count, axis=axis),
        lambda x, i: ops.take_along_axis(x, i, axis),
        lambda x, i: torch.gather(x, axis, i),
        [x, Indices(shape, x[axis])],
    )


def index_add(x: Shape, count: int, axis: int) -> Case:
    shape = tuple(count if a == axis else n for a, n in enumerate(x))
    return Case(
        "index_add",
        _stated(count=count, axis=axis),
        lambda x, i, values: ops.index_add(x, i, values, axis),
        lambda x, i, values: torch.index_add(x, axis, i, values),
        [x, Indices((count,), x[axis]), shape],
    )


def top_k(x: Shape, k: int, axis: int) -> Case:
    return Case(
        "top_k",
        _stated(k=k, axis=axis),
        lambda x: ops.top_k(x, k, axis)[0],
        lambda x: torch.topk(x, k, axis)[0],
        [x],
    )


def transpose(x: Shape, axes: Shape) -> Case:
    return Case(
        "transpose",
        _stated(axes=axes),
        lambda x: x.transpose(axes),
        lambda x: _Permuted.apply(x, axes),
        [x],
    )


class _Permuted(torch.autograd.Function):
    """`permute` that moves the elements in both directions, where PyTorch's own gives a view."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, axes: Shape) -> torch.Tensor:
        context.back = tuple(np.argsort(axes))
        return x.permute(axes).contiguous()

    @staticmethod
    def backward(context: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        return dy.permute(context.back).contiguous(), None


def _convolutions() -> Iterator[Case]:
    # The classifiers' own.
    yield conv((8, 3, 224, 224), 64, 7, stride=2)
    yield conv((8, 3, 227, 227), 96, 11, stride=4, pad=0)
    yield conv((8, 64, 56, 56), 64, 3)
    yield conv((8, 128, 56, 56), 128, 3, stride=2)
    yield conv((8, 256, 56, 56), 512, 1, stride=2)
    yield conv((8, 512, 7, 7), 512, 3)
    yield conv((8, 1024, 14, 14), 256, 1)
    yield conv((1, 2048, 7, 7), 512, 1)
    yield conv((8, 128, 17, 17), 128, (1, 7))
    yield conv((8, 128, 17, 17), 192, (7, 1))
    yield conv((32, 576, 1, 1), 144, 1)
    # Very few channels in or out.
    yield conv((4, 1, 256, 256), 64, 9)
    yield conv((4, 3, 256, 256), 3, 3)
    yield conv((4, 1, 512, 512), 1, 5)
    yield conv((4, 64, 128, 128), 3, 3)
    yield conv((4, 32, 128, 128), 1, 5)
    yield conv((4, 64, 128, 128), 2, 1)
    yield conv((8, 2, 56, 56), 1, 7)
    yield conv((2, 512, 38, 38), 16, 3)
    # Large kernels, strides and dilations.
    yield conv((8, 3, 224, 224), 384, 16, stride=16, pad=0)
    yield conv((8, 96, 56, 56), 192, 2, stride=2, pad=0)
    yield conv((1, 256, 16, 16), 1024, 7, pad=0)
    yield conv((2, 256, 33, 33), 256, 3, dilation=12)
    yield conv((2, 256, 33, 33), 128, 3, dilation=24)
    yield conv((2, 32, 64, 64), 32, 15)
    # Groups, depthwise, and channel multipliers.
    yield conv((8, 128, 56, 56), 128, 3, group=32)
    yield conv((8, 256, 28, 28), 256, 3, group=32, stride=2)
    yield conv((8, 64, 56, 56), 64, 3, group=32)
    yield conv((8, 240, 28, 28), 240, 1, group=3)
    yield conv((8, 144, 56, 56), 144, 3, group=144)
    yield conv((8, 240, 28, 28), 240, 5, group=240, stride=2)
    yield conv((8, 96, 56, 56), 96, 7, group=96)
    yield conv((2, 64, 56, 56), 64, 31, group=64)
    yield conv((8, 32, 56, 56), 64, 3, group=32)
    yield conv((8, 3, 224, 224), 24, 7, group=3, stride=2)
    yield conv((4, 3, 256, 256), 3, 11, group=3)
    # One and three dimensions.
    yield conv((8, 80, 1000), 384, 3)
    yield conv((8, 1, 16000), 128, 10, stride=5, pad=0)
    yield conv((8, 64, 4000), 64, 3, dilation=128)
    yield conv((8, 256, 500), 256, 31, group=256)
    yield conv((1, 3, 16, 112, 112), 64, 3)
    yield conv((2, 64, 8, 28, 28), 128, 3)
    yield conv((2, 32, 16, 32, 32), 64, 3, stride=2)
    yield conv((2, 128, 8, 14, 14), 128, (3, 1, 1))
    yield conv((2, 96, 8, 28, 28), 96, 3, group=96)
    # Transposed.
    yield conv((8, 256, 16, 16), 128, 4, True, stride=2, pad=1)
    yield conv((4, 128, 64, 64), 64, 2, True, stride=2, pad=0)
    yield conv((8, 64, 64, 64), 3, 4, True, stride=2, pad=1)
    yield conv((1, 21, 34, 34), 21, 16, True, stride=8, pad=0)
    yield conv((1, 21, 16, 16), 21, 64, True, stride=32, pad=0, group=21)
    yield conv((1, 1, 64, 64), 1, 16, True, stride=8, pad=0)
    yield conv((64, 100, 1, 1), 512, 4, True, pad=0)
    yield conv((2, 64, 8, 16, 16), 32, 2, True, stride=2, pad=0)
    yield conv((4, 256, 250), 128, 16, True, stride=8, pad=4)


def _poolings() -> Iterator[Case]:
    for kind in ("max", "avg"):
        yield pool(kind, (8, 64, 112, 112), 3, 2, 1)
        yield pool(kind, (8, 128, 56, 56), 2, 2)
        yield pool(kind, (8, 256, 28, 28), 3, 1, 1)
        yield pool(kind, (8, 512, 14, 14), 5, 3)
        yield pool(kind, (8, 1024, 7, 7), 7)
        yield pool(kind, (8, 480, 20, 20), 19)
        yield pool(kind, (4, 256, 20, 20), 13, 1, 6)
        yield pool(kind, (2, 32, 96, 96), 31, 1, 15)
        yield pool(kind, (2, 512, 60, 60), 30, 30)
        yield pool(kind, (8, 2048, 7, 7), None)
        yield pool(kind, (2, 32, 256, 256), None)
        yield pool(kind, (8, 3, 256, 256), 2, 2)
        yield pool(kind, (4, 1, 512, 512), 3, 1, 1)
        yield pool(kind, (16, 128, 2000), 4, 4)
        yield pool(kind, (2, 64, 16, 56, 56), 2, 2)


def _products() -> Iterator[Case]:
    for sizes in [
        *[(1, 4096, 4096), (8, 9216, 1024), (16, 2048, 1000), (128, 784, 1024), (64, 500, 10)],
        *[(1024, 768, 3072), (512, 256, 16000), (100000, 3, 64), (100000, 64, 1), (4096, 16, 16)],
        (32, 100000, 8),
    ]:
        yield dense(*sizes)
    yield matmul((1024, 1024), (1024, 1024))
    yield matmul((1, 2048), (2048, 2048))
    yield matmul((4096, 1024), (1024, 1))
    yield matmul((2048, 1), (1, 2048))
    yield matmul((4, 200000), (200000, 4))
    yield matmul((48, 197, 64), (48, 64, 197))
    yield matmul((96, 1, 64), (96, 64, 1024))
    yield matmul((20000, 4, 4), (20000, 4, 4))
    yield matmul((32, 1024, 3), (32, 3, 3))
    yield matmul((4, 64, 16384), (4, 16384, 64))


def _reductions() -> Iterator[Case]:
    for kind in ("sum", "max"):
        yield reduction(kind, (4000000,), None)
        for shape in [(2000, 2000), (1000000, 3), (3, 1000000), (100000, 20)]:
            yield from (reduction(kind, shape, axis) for axis in (0, 1))
        for axes in (1, (0, 2, 3), (2, 3), 2):
            yield reduction(kind, (32, 256, 14, 14), axes)
    yield reduction("argmax", (256, 30000), 1)
    yield reduction("argmax", (4, 21, 256, 256), 1)
    yield reduction("argmax", (200000, 10), 1)
    for shape, axis in [
        *[((256, 1000), 1), ((512, 16000), 1), ((100000, 2), 1), ((70000, 21), 1)],
        *[((8, 12, 197, 197), 3), ((4, 21, 128, 128), 1), ((1, 1000000), 1), ((2000, 512), 0)],
    ]:
        yield softmax(shape, axis)
    yield softmax((512, 16000), 1, "log_softmax")


def _normalisations() -> Iterator[Case]:
    for x in [(8, 64, 56, 56), (32, 1024, 7, 7), (8, 3, 128, 128), (512, 1024)]:
        weights, images = ((x[1],),) * 2, len(x) > 2
        yield Case(
            "batch_norm",
            "",
            lambda x, g, b: ops.batch_norm(x, *_statistics(x.shape[1]), g, b),
            lambda x, g, b: F.batch_norm(x, None, None, g, b, training=True),
            [x],
            weights,
            images,
        )
    for x, groups in [((4, 128, 64, 64), 32), ((8, 512, 8, 8), 32), ((4, 64, 128, 128), 64)]:
        yield Case(
            "group_norm",
            _stated(groups=groups),
            lambda x, g, b, groups=groups: ops.group_norm(x, groups, g, b),
            lambda x, g, b, groups=groups: F.group_norm(x, groups, g, b),
            [x],
            ((x[1],),) * 2,
            images=True,
        )
    for x in [(2048, 768), (25000, 96), (100000, 8), (4, 100000)]:
        theirs = lambda x, g, b: F.layer_norm(x, g.shape, g, b)  # noqa: E731
        yield Case("layer_norm", "", ops.layer_norm, theirs, [x], ((x[1],),) * 2)
    for size in (5, 31):
        yield Case(
            "lrn",
            _stated(size=size),
            lambda x, size=size: ops.lrn(x, size),
            lambda x, size=size: F.local_response_norm(x, size),
            [(8, 96, 55, 55)],
            images=True,
        )
    yield Case("l2_norm", "", ops.l2_norm, F.normalize, [(4, 512, 38, 38)], images=True)


def _attentions() -> Iterator[Case]:
    def by_hand(q: Any, k: Any, v: Any) -> Any:
        places = ops.arange(q.shape[2])
        scores = q @ k.transpose((0, 1, 3, 2)) * 0.125
        return ops.softmax(ops.where(places <= places[:, None], scores, -math.inf), -1) @ v

    sdpa = F.scaled_dot_product_attention
    for batch, length in [(32, 64), (8, 197), (8, 256), (1, 1024), (1, 4096)]:
        inputs: list[Any] = [(batch, 8 if length < 4096 else 4, length, 64)] * 3
        yield Case("attention", "", ops.attention, sdpa, inputs)
        causal = partial(sdpa, is_causal=True)
        yield Case("attention", "causal", partial(ops.attention, causal=True), causal, inputs)
        if length in (256, 1024):
            yield Case("attention", "causal, by hand", by_hand, causal, inputs)
    for shape in [(4, 8, 512, 32), (2, 4, 512, 128)]:
        yield Case("attention", "", ops.attention, sdpa, [shape] * 3)
    yield Case(
        "attention",
        "padded",
        lambda q, k, v, mask: ops.attention(q, k, v, mask > 0),
        lambda q, k, v, mask: sdpa(q, k, v, mask > 0),
        [*[(8, 12, 128, 64)] * 3, Indices((8, 1, 1, 128), 8)],
    )
    yield Case(
        "attention", "to 1024", ops.attention, sdpa, [(8, 8, 1, 64), *[(8, 8, 1024, 64)] * 2]
    )


def _statistics(channels: int) -> list[Any]:
    return [Tensor(shape=(channels,)).Constant(1) for _ in range(2)]


def _elementwise() -> Iterator[Case]:
    images = (8, 64, 56, 56)
    for name, ours, theirs in [
        ("relu", ops.relu, F.relu),
        ("sigmoid", ops.sigmoid, torch.sigmoid),
        ("tanh", ops.tanh, torch.tanh),
        ("elu", ops.elu, F.elu),
        ("softplus", ops.softplus, F.softplus),
        ("swish", ops.swish, F.silu),
        ("exp", ops.exp, torch.exp),
        ("sin", ops.sin, torch.sin),
        ("cos", ops.cos, torch.cos),
        ("log", lambda x: ops.log(abs(x) + 1), lambda x: torch.log(abs(x) + 1)),
        ("pow", lambda x: (abs(x) + 1) ** 0.3, lambda x: (abs(x) + 1) ** 0.3),
        ("remainder", lambda x: x % 0.75, lambda x: x % 0.75),
        ("clip", lambda x: ops.clip(x, 0, 1), lambda x: x.clamp(0, 1)),
    ]:
        yield Case(name, "", ours, theirs, [images])
    yield Case("prelu", "", ops.prelu, F.prelu, [images], ((64,),), images=True)
    for a, b in [(images, (8, 64, 1, 1)), ((500000, 3), (3,)), ((1500, 1), (1, 1500))]:
        settings = "by " + "x".join(map(str, b))
        yield Case("multiply", settings, lambda a, b: a * b, torch.mul, [a], (b,))
    for scores, labels in [((512, 16000), (512,)), ((4, 21, 128, 128), (4, 128, 128))]:
        inputs = [scores, Indices(labels, scores[1])]
        yield Case("cross_entropy", "", ops.softmax_cross_entropy, F.cross_entropy, inputs)


def _moves() -> Iterator[Case]:
    for kind in ("nearest", "bilinear"):
        yield resize(kind, (4, 128, 32, 32), (64, 64))
        yield resize(kind, (2, 21, 64, 64), (512, 512))
        yield resize(kind, (8, 3, 480, 640), (192, 256))
        yield resize(kind, (2, 512, 6, 6), (60, 60))
        yield resize(kind, (1, 32, 16, 32, 32), (32, 64, 64))
    for mode in ("constant", "reflect", "edge"):
        yield padding(mode, (4, 128, 64, 64), 1)
        yield padding(mode, (8, 3, 256, 256), 4)
    yield take((50000, 256), 4096, 0)
    yield take((1000000,), 500000, 0)
    yield take((512, 4096), 1024, 1)
    yield take((64, 4), 200000, 0)
    yield take_along_axis((2048, 1000), 100, 1)
    yield take_along_axis((2048, 256), 1024, 0)
    yield take_along_axis((4096, 1000), 1, 1)
    yield index_add((10000, 64), 50000, 0)
    yield index_add((1000,), 1000000, 0)
    yield index_add((256, 2000), 4000, 1)
    for x, k, axis in [
        *[((256, 1000), 5, 1), ((8, 50000), 50, 1), ((1, 200000), 2000, 1), ((20000, 64), 2, 1)],
        *[((1024, 1024), 20, 1), ((64, 2000), 2000, 1), ((2000, 256), 10, 0)],
    ]:
        yield top_k(x, k, axis)
    yield transpose((2000, 2000), (1, 0))
    yield transpose((8, 256, 12, 64), (0, 2, 1, 3))
    yield transpose((8, 3, 256, 256), (0, 2, 3, 1))
    yield transpose((8, 256, 256, 3), (0, 3, 1, 2))
    yield transpose((4, 16, 2, 2, 128, 128), (0, 1, 4, 2, 5, 3))
    yield Case(
        "im2col",
        "kernel=3",
        lambda x: ops.im2col(x, 3, pad=1),
        lambda x: F.unfold(x, 3, padding=1).unflatten(2, x.shape[2:]),
        [(4, 32, 56, 56)],
    )
    yield Case(
        "channel_shuffle",
        "group=2",
        lambda x: ops.channel_shuffle(x, 2),
        lambda x: F.channel_shuffle(x, 2),
        [(8, 116, 28, 28)],
        images=True,
    )


def everyday() -> list[Case]:
    families = _convolutions, _poolings, _products, _attentions, _reductions, _normalisations
    return [case for family in (*families, _elementwise, _moves) for case in family()]


def drawn(seed: int, count: int) -> list[Case]:
    """Cases of the kinds that have most settings, each of 0.2 to 4 million elements."""
    random = np.random.default_rng(seed)

    def pick(*choices: Any) -> Any:
        return choices[random.integers(len(choices))]

    def between(low: float, high: float) -> int:
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    def images(channels: int, least: int, elements: int) -> Shape:
        rank, batch = pick(1, 2, 2, 2, 2, 3), pick(1, 2, 4, 8, 16)
        side = (elements / batch / channels) ** (1 / rank)
        return batch, channels, *(max(between(side * 0.7, side * 1.4), least) for _ in range(rank))

    def factors(rank: int) -> Shape:
        shares = random.dirichlet([1] * rank)
        return tuple(max(round(between(1e6, 4e6) ** share), 2) for share in shares)

    def any_conv() -> Case:
        group = pick(1, 1, 1, 2, 8, 32, between(3, 256))
        each, outputs = (between(1, 256 / group) for _ in range(2))
        x = images(group * each, 4, between(2e5, 1e6) * each // max(each, outputs))
        kernel = pick(1, 2, 3, 3, 3, 5, 7, 11)
        kernel, stride = min(kernel, 3) if len(x) == 5 else kernel, pick(1, 1, 1, 2, 2, 3)
        dilation, transposed = pick(1, 1, 1, 2, 4) if kernel % 2 else 1, pick(0, 0, 0, 1)
        window = {"stride": stride, "dilation": dilation, "group": group}
        return conv(x, group * outputs, kernel, bool(transposed), **window)

    def any_pool() -> Case:
        x = images(between(1, 512), 3, between(5e5, 3e6))
        kernel = between(2, min(*x[2:], 5 if len(x) == 5 else 40))
        stride = pick(1, 2, max(kernel // 2, 1), kernel)
        return pool(pick("max", "avg"), x, kernel, stride, pick(0, (kernel - 1) // 2))

    def any_dense() -> Case:
        rows, depth = factors(2)
        return dense(rows, depth, between(1, max(min(4e6 / rows, 4e6 / depth, 512), 1)))

    def any_reduction() -> Case:
        x = factors(pick(2, 3, 4))
        axis = int(random.integers(len(x)))
        kind = pick("sum", "mean", "max", "argmax", "softmax")
        return softmax(x, axis) if kind == "softmax" else reduction(kind, x, axis)

    def any_move() -> Case:
        x = factors(pick(2, 3))
        axis = int(random.integers(len(x)))
        maker = pick(take, take_along_axis, index_add, top_k)
        return maker(x, between(max(x[axis] / 100, 1), x[axis]), axis)

    def any_resize() -> Case:
        x = (pick(1, 4), between(1, 256))
        x += tuple(between(200, 700) // round(x[1] ** 0.5) for _ in range(2))
        return resize(pick("nearest", "bilinear"), x, tuple(between(n / 3, n * 3) for n in x[2:]))

    makers = any_conv, any_conv, any_pool, any_dense, any_reduction, any_move, any_resize
    return [makers[number % len(makers)]() for number in range(count)]
