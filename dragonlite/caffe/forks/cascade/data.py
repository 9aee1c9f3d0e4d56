"""Cascade R-CNN's data layers, for training and for testing."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.data.entries import Listed
from dragonlite.caffe.data.images import read_image
from dragonlite.caffe.data.interpolation import resampled
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.samples import Sample, SampleSource, stacked
from dragonlite.caffe.data.source import Batch, BatchSource, require_settings
from dragonlite.caffe.data.transform import ImageTransform, Window
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import area, centred, halves, overlaps, shared_area
from dragonlite.caffe.forks.cascade.coding import AnchorGroup, as_top
from dragonlite.caffe.forks.cascade.windows import ByOrientation, Listing, read_windows
from dragonlite.caffe.forks.checks import require_choice
from dragonlite.caffe.forks.ssd.data import label_rows
from dragonlite.caffe.forks.ssd.images import distorted
from dragonlite.core.memory import Array
from dragonlite.proto import Message

# Sides are multiples of this, so that the levels of a feature pyramid fit.
_UNIT = 32
# An image is placed up to so many pixels off its centre, at random.
_NOISE = 10


def _rounded(value: float, unit: int = 1) -> int:
    return max(int(value / unit + 0.5), 1) * unit


def _resized(
    image: Array, boxes: Sequence[Array], height: int, width: int
) -> tuple[Array, list[Array]]:
    """The image at this size, and tables whose first four columns are boxes in it."""
    factors = [width / image.shape[2], height / image.shape[1]] * 2
    moved = [x.copy() for x in boxes]
    for table in moved:
        table[:, :4] *= factors
    return resampled(image, height, width), moved


def _whole(transform: ImageTransform, image: Array) -> Array:
    transform.output_shape(image.shape)
    return transform.applied(image, Window(0, 0, image.shape[1], image.shape[2], False))


class _Evaluation(SampleSource):
    def __init__(self, ctx: LayerContext):
        require_settings(ctx.proto, "eval_data_param", "source", "batch_size")
        self._p = p = ctx.proto.eval_data_param
        self._transform = ImageTransform(ctx.proto.transform_param, ctx.phase)
        super().__init__(
            ctx.proto, Listed(read_windows(p.source, p.root_folder), False), p.batch_size
        )

    def sample(self, entry: Listing, rng: np.random.Generator, place: Place) -> Sample:
        p, image = self._p, read_image(entry.path, color=True)
        size: Sequence[float] = image.shape[1:]
        if p.resize_height and p.resize_width:
            size = p.resize_height, p.resize_width
        elif p.short_size and p.long_size:
            size = [min(_rounded(side * p.short_size / min(size)), p.long_size) for side in size]
        image, (objects,) = _resized(
            image, [entry.objects], _rounded(size[0], _UNIT), _rounded(size[1], _UNIT)
        )
        return _whole(self._transform, image), objects, np.reshape(image.shape[1:], (2, 1, 1))

    def joined(self, samples: Sequence[Sample]) -> Batch:
        images, objects, sizes = zip(*samples, strict=True)
        return [stacked(images), as_top(label_rows(objects)), stacked(sizes)]


class _Training(SampleSource):
    """DetectionData's source. It puts each image on a canvas, sized by the batch's first."""

    def __init__(self, ctx: LayerContext):
        block = "detection_data_param"
        require_settings(ctx.proto, block, "source", "batch_size")
        self._p = p = ctx.proto.detection_data_param
        require_choice(ctx, block, "shuffle", "random", "random_aspect")
        require_choice(ctx, block, "coord_num", 4)
        self._anchors = [
            AnchorGroup(((w, h),), stride)
            for w, h, stride in zip(p.field_w, p.field_h, p.stride, strict=False)
        ]
        grids = ctx.top_count - 1 - p.output_gt_boxes
        if not len(p.field_w) == len(p.field_h) == len(p.stride) == grids or 0 in p.stride:
            fix = "give a stride, a field_w and a field_h for each top of labels"
            raise ctx.error("its anchors do not go with its tops", block, fix)
        self._mirror = ctx.proto.transform_param.mirror
        self._transform = ImageTransform(ctx.proto.transform_param, ctx.phase)
        listed = read_windows(p.source, p.root_folder)
        entries = (
            ByOrientation(listed, p.batch_size)
            if p.shuffle == "random_aspect"
            else Listed(listed, p.HasField("shuffle"))
        )
        super().__init__(ctx.proto, entries, p.batch_size)

    def sample(self, entry: Listing, rng: np.random.Generator, place: Place) -> Sample:
        p = self._p
        image = read_image(entry.path, color=True)
        tables = [entry.objects.copy(), entry.unknown.copy()]
        if p.HasField("distort_param"):
            image = distorted(image, p.distort_param, rng)
        if self._mirror and rng.integers(2):
            image = image[..., ::-1]
            for table in tables:
                table[:, [0, 2]] = image.shape[2] - table[:, [2, 0]]
        ratio = place.draws().choice(p.template_ratio or [1])
        size = self._usual_size(image.shape[1:], ratio)
        canvas = _canvas_size(p, size, ratio)
        chosen = None  # the box of the object that sets the zoom, and that the canvas centres on
        if len(tables[0]):
            factors = [size[1] / image.shape[2], size[0] / image.shape[1]] * 2
            chosen = tables[0][rng.integers(len(tables[0])), :4] * factors
        zoom = self._zoom(chosen, rng)
        image, tables = _resized(
            image, tables, _rounded(size[0] * zoom[1]), _rounded(size[1] * zoom[0])
        )
        centre = (
            rng.random(2) * image.shape[:0:-1] if chosen is None else centred(chosen)[:2] * zoom
        )
        return (
            _whole(self._transform, image),
            *tables,
            np.array(canvas),
            centre,
            rng.integers(-_NOISE, _NOISE, 2),
        )

    def _usual_size(self, size: Sequence[int], ratio: float) -> list[int]:
        p = self._p
        if p.resize_height and p.resize_width:
            return [p.resize_height, p.resize_width]
        fitted = (
            _rounded(p.short_size * ratio, _UNIT) / min(size) if p.short_size and p.long_size else 1
        )
        return [_rounded(side * (p.resize_ratio or fitted)) for side in size]

    def _zoom(self, chosen: Array | None, rng: np.random.Generator) -> Array:
        """Further random factors for the width and the height."""
        p, factors = self._p, np.ones(2)
        ends = np.array([p.low_scale_ratio, p.high_scale_ratio])
        if not ends.all() and chosen is not None:
            ends = np.array([p.min_scale, p.max_scale]) / math.sqrt(max(float(area(chosen, 1)), 1))
        if ends.min() > 0 and rng.random() < p.multiscale_prob:
            factors *= math.exp(rng.uniform(*sorted(np.log(ends))))
            if min(ends := np.array([p.min_whaspect, p.max_whaspect])) > 0:
                factors *= np.exp(rng.uniform(*sorted(np.log(ends))) * np.array([0.5, -0.5]))
        return factors

    def joined(self, samples: Sequence[Sample]) -> Batch:
        p, sides = self._p, samples[0][3][::-1]
        images, labels, truths = np.zeros((len(samples), 3, *sides[::-1]), np.float32), [], []
        for canvas, (image, objects, unknown, _, centre, noise) in zip(
            images, samples, strict=True
        ):
            slack = sides - image.shape[:0:-1]
            wanted = np.where(
                slack >= 0, np.floor(slack / 2 + 0.5) + noise, sides / 2 - centre - noise
            )
            shift = np.clip(wanted, np.minimum(slack, 0), np.maximum(slack, 0)).astype(int)
            left, top = np.maximum(shift, 0)
            width, height = np.minimum(sides, image.shape[:0:-1])
            part = Window(max(-shift[1], 0), max(-shift[0], 0), height, width, False).of(image)
            canvas[:, top : top + height, left : left + width] = part
            objects = objects + np.r_[shift, shift, 0, 0, 0].astype(np.float32)
            middle, size = halves(centred(objects[:, :4]))
            unfit = (
                (middle < 0) | (middle >= sides) | (size + 1 < [p.min_gt_width, p.min_gt_height])
            ).any(1)
            objects[:, 5] = (objects[:, 5] != 0) | unfit
            frame = np.array([left, top, left + width, top + height], np.float32)
            labels.append(
                anchor_labels(p, self._anchors, sides, frame, objects, unknown + np.tile(shift, 2))
            )
            truths.append(objects)
        return [images, *map(stacked, zip(*labels, strict=True)), as_top(label_rows(truths))]


def _canvas_size(p: Message, size: Sequence[int], ratio: float) -> Sequence[int]:
    """The height and the width of a batch whose first image has this size."""
    if p.crop_height and p.crop_width:
        return p.crop_height, p.crop_width
    sides = [p.crop_long_size, p.crop_short_size]
    if not all(sides) and p.long_size and p.short_size:
        sides = [_rounded(side * ratio, _UNIT) for side in (p.long_size, p.short_size)]
    if not all(sides) or (p.resize_height and p.resize_width):
        return size
    return sides if size[0] >= size[1] else sides[::-1]


def _covered(boxes: Array, others: Array) -> Array:
    """The share of each box that each of the others covers."""
    return shared_area(boxes[:, None], others, 1) / area(boxes, 1)[:, None]


def anchor_labels(
    p: Message,
    groups: Sequence[AnchorGroup],
    sides: Array,
    frame: Array,
    objects: Array,
    unknown: Array,
) -> list[Array]:
    """For each anchor's grid, six planes: the class, the object's centre and size, the overlap.

    `frame` is the part of a canvas with these `sides` that has pixels. An anchor that is to be
    ignored has no class and an overlap of 1.
    """
    wanted = np.column_stack(
        [objects[:, 4] * (objects[:, 5] == 0), centred(objects[:, :4]) + np.array([0, 0, 1, 1])]
    )
    grids, fits, matched = [], [], np.zeros(len(objects), bool)
    for group in groups:
        width, height = (_rounded(side / group.stride) for side in sides)
        anchors = group.boxes(np.empty((0, 0, height, width), np.float32))
        cells = centred(anchors)[:, :2] // group.stride
        first, count = np.floor(np.array([frame[:2], frame[2:] - frame[:2]]) / group.stride + 0.5)
        usable = ((cells >= first) & (cells < first + count)).all(1)
        if p.HasField("anchor_ignore_margin_ratio"):
            margin = np.array(group.sizes[0]) / 2 * p.anchor_ignore_margin_ratio
            usable &= (
                (anchors[:, :2] >= frame[:2] - margin) & (anchors[:, 2:] < frame[2:] + margin)
            ).all(1)
        elif p.HasField("anchor_ignore_iou_thr"):
            usable &= _covered(anchors, frame[None])[:, 0] >= p.anchor_ignore_iou_thr
        table = overlaps(anchors[:, None], objects[:, :4], 1) * usable[:, None]
        best, planes = table.max(1, initial=0), np.zeros((len(anchors), 6), np.float32)
        found = best > p.fg_threshold
        doubtful = _covered(anchors, unknown).sum(1) >= p.ignore_fg_threshold
        planes[:, 5] = np.where(~usable | (doubtful & ~found), 1, best)
        if found.any():
            planes[found, :5] = wanted[nearest := table[found].argmax(1)]
            matched[nearest] = True
        grids.append(planes.T.reshape(6, height, width))
        fits.append(table.max(0))
    # An object that no anchor overlaps enough goes to the cell at its centre, in its best grid.
    for number in np.flatnonzero(~matched & (wanted[:, 0] > 0)) if groups else ():
        which = int(np.argmax(overlap := [fit[number] for fit in fits]))
        row, column = np.clip(
            wanted[number, 2:0:-1] // groups[which].stride,
            0,
            np.subtract(grids[which].shape[1:], 1),
        ).astype(int)
        if overlap[which] >= p.pickup_iou_thr and not grids[which][0, row, column]:
            grids[which][:, row, column] = [*wanted[number], overlap[which]]
    return grids


def _assumed_for_training(proto: Message, images: tuple[int, ...]) -> list[tuple[int, ...]]:
    p = proto.detection_data_param
    size = _canvas_size(p, (p.resize_height or images[2], p.resize_width or images[3]), 1)
    grids = [
        (images[0], 6, *(_rounded(side / max(stride, 1)) for side in size)) for stride in p.stride
    ]
    return [(*images[:2], *size), *grids, (1, 8, 1, 1)]


def _assumed_for_testing(proto: Message, images: tuple[int, ...]) -> list[tuple[int, ...]]:
    p = proto.eval_data_param
    size = p.resize_height or p.long_size or images[2], p.resize_width or p.short_size or images[3]
    return [
        (*images[:2], *(_rounded(side, _UNIT) for side in size)),
        (1, 8, 1, 1),
        (images[0], 2, 1, 1),
    ]


@layer(
    "DetectionData",
    0,
    (1, None),
    kind="source",
    source_block="detection_data_param",
    assumed_shapes=_assumed_for_training,
)
def detection_data(ctx: LayerContext) -> BatchSource:
    return read_ahead(ctx, _Training(ctx))


@layer(
    "EvalData",
    0,
    (2, 3),
    kind="source",
    source_block="eval_data_param",
    assumed_shapes=_assumed_for_testing,
)
def eval_data(ctx: LayerContext) -> BatchSource:
    return read_ahead(ctx, _Evaluation(ctx))
