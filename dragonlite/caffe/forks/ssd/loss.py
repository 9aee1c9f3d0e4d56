"""SSD's MultiBoxLoss. Matching and mining are operators too, so a step stays one program."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dragonlite import ops
from dragonlite.caffe.catalog.loss import LARGEST_LOSS, normalized
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import decoded, encoded, overlaps, smooth_l1
from dragonlite.caffe.forks.checks import require_positive, require_rows, require_shape
from dragonlite.caffe.forks.ssd.matching import Matches, Objects, match, unsuppressed
from dragonlite.core.dtypes import BOOL, FLOAT32, INT64
from dragonlite.core.sizes import product
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.primitives.elementwise import StraightThrough
from dragonlite.graph.primitives.gather import Gather, ScatterAdd, take_unchecked
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import arange, full
from dragonlite.ops.ranking import among_best
from dragonlite.proto import caffe_pb2

_BLOCK = "multibox_loss_param"


class MultiBox:
    """The parts of the loss. RefineDet changes `priors`, `labels` and `candidates` before `loss`.

    A group is an image; or, where each class matches its own predictions, a class of an image.
    """

    def __init__(
        self, ctx: LayerContext, offsets: Tensor, scores: Tensor, priors: Tensor, truth: Tensor
    ):
        self._ctx, self._p = ctx, (p := ctx.proto.multibox_loss_param)
        _check_settings(ctx)
        self.coding: str = caffe_pb2.PriorBoxParameter.CodeType.Name(p.code_type)
        images, count = product(offsets.shape[:1]), product(priors.shape[2:]) // 4
        fix = "give the offsets, the scores, PriorBox's top, and then the labels"
        table = require_shape(priors[:1], (2, count, 4), "the priors", fix)
        #: The priors' corners and variances, each of shape (1 or images, priors, 4).
        self.priors, self.variances = table[:1], table[1:]
        fix = "check num_classes, and that each PriorBox makes the boxes that are predicted"
        sets = 1 if p.share_location else p.num_classes
        self._offsets = require_shape(offsets, (images, count, sets, 4), "the offsets", fix)
        self._scores = require_shape(scores, (images, count, p.num_classes), "the scores", fix)
        require_rows(truth.shape, 8, "labels")
        self._rows = truth.reshape((product(truth.shape[:-1]), 8))
        self.labels = self._rows[:, 1]
        #: Which priors may be hard examples.
        self.candidates = full(True, (images, count), BOOL)
        self._groups = 1 if p.use_prior_for_matching else sets

    def moved(self, priors: Tensor, offsets: Tensor) -> Tensor:
        scaled = offsets if self._p.encode_variance_in_target else offsets * self.variances
        return decoded(priors, ops.stop_gradient(scaled), self.coding)

    def _objects(self) -> tuple[Objects, Tensor]:
        """The objects, and their classes."""
        p, rows, images = self._p, self._rows, self._scores.shape[0]
        present = ops.not_equal(rows[:, 0], -1)
        fix = "give each row the number of its image in the batch, or -1"
        image = ops.maximum(
            CheckedIndices(images, -1, "image", "images", fix).whole_numbers(rows[:, 0]), 0
        )
        labels = ops.where(present, self.labels, -1)
        if p.background_label_id < p.num_classes:
            # A check with a limit of 0 rejects all but -1, and is shown only background labels.
            fix = "number the objects' classes apart from background_label_id"
            check = CheckedIndices(0, -1, "label", "classes of background objects", fix)
            is_background = ops.equal(labels, p.background_label_id)
            labels = ops.maximum(labels, check(ops.where(is_background, labels, -1)))
        if p.map_object_to_agnostic and p.share_location:
            labels = ops.where(present, p.background_label_id + 1, labels)
        fix = "raise num_classes, which counts the background too"
        labels = CheckedIndices(p.num_classes, -1, "label", "classes", fix).whole_numbers(labels)
        labels = ops.maximum(labels, 0)
        counted = present if p.use_difficult_gt else present & ops.equal(rows[:, 7], 0)
        groups = image * self._groups + (labels if self._groups > 1 else 0)
        return Objects(groups, rows[:, 3:7], counted), labels

    def loss(self) -> Tensor:
        ctx, p, (images, count, _) = self._ctx, self._p, self._scores.shape
        total = images * self._groups
        objects, labels = self._objects()
        priors = (
            self.priors if self.priors.shape[0] == 1 else ops.repeat(self.priors, self._groups, 0)
        )
        by_group = self._offsets.transpose((0, 2, 1, 3))[:, : self._groups].reshape(
            (total, count, 4)
        )
        boxes = priors if p.use_prior_for_matching else self.moved(priors, by_group)
        within = (boxes >= 0) & (boxes <= 1)
        usable = full(True, (total, count), BOOL)
        if p.ignore_cross_boundary_bbox:
            usable = usable & (within.astype(FLOAT32).sum(2) > 3)
        shared = p.use_prior_for_matching and priors.shape[0] == 1
        theirs = (
            boxes
            if shared
            else take_unchecked(boxes.broadcast_to((total, count, 4)), objects.groups, 0)
        )
        table = overlaps(theirs, objects.boxes[:, None])
        if p.ignore_cross_boundary_bbox:
            table = ops.where(take_unchecked(usable, objects.groups, 0), table, 0)
        threshold = p.overlap_threshold if p.match_type == p.PER_PREDICTION else math.inf
        matches = match(objects, table, total, threshold)

        positive, rows = matches.rows >= 0, ops.maximum(matches.rows, 0)
        classes = take_unchecked(labels, rows, 0)
        offsets = by_group
        if not p.share_location and self._groups == 1:
            offsets = Gather(2)(self._offsets, classes[..., None, None]).reshape((images, count, 4))
        learned = positive[..., None] & within if p.bp_inside else positive[..., None]
        targets = encoded(priors, take_unchecked(objects.boxes, rows, 0), self.coding)
        box_losses = self._box_losses(offsets, targets, learned)
        class_losses = self._class_losses(classes, positive)
        if p.mining_type != p.NONE:
            hardness = class_losses + (box_losses if p.mining_type == p.HARD_EXAMPLE else 0)
            chosen = self._mined(ops.stop_gradient(hardness), objects, matches, usable, by_group)
            positive = positive & chosen
            class_losses, box_losses = (ops.where(chosen, x, 0) for x in (class_losses, box_losses))
        # As in the fork, `propagate_down: false` takes a term out of the loss too.
        on_boxes, on_classes = [*ctx.proto.propagate_down, True, True][:2]
        summed = box_losses.sum() * (p.loc_weight * on_boxes) + class_losses.sum() * float(
            on_classes
        )
        counted = positive.astype(FLOAT32).reshape((images, self._groups, count)).sum(1)
        return normalized(ctx, summed, counted, images).reshape(())

    def _box_losses(self, offsets: Tensor, targets: Tensor, learned: Tensor) -> Tensor:
        p = self._p
        if p.encode_variance_in_target:
            errors = (offsets - ops.where(learned, targets, 0)) / self.variances
        else:
            errors = offsets - targets / self.variances
        errors = ops.where(learned, errors, 0)
        if p.loc_loss_type == p.L2:
            return (errors * errors).sum(2) / 2
        return smooth_l1(errors).sum(2)

    def _class_losses(self, classes: Tensor, positive: Tensor) -> Tensor:
        """The classification loss of each image's priors. Unmatched ones are background."""
        p, scores = self._p, self._scores
        if p.map_object_to_agnostic:
            classes = full(p.background_label_id + 1, classes.shape, INT64)
        shape = scores.shape[0], self._groups, scores.shape[1]
        marked = ops.where(positive, classes, -1).reshape(shape)
        last = marked.max(1)
        wanted = ops.where(last >= 0, last, p.background_label_id)[..., None]
        targets = ops.equal(wanted, arange(p.num_classes))
        if p.conf_loss_type == p.SOFTMAX:
            losses = -ops.where(targets, ops.log_softmax(scores, 2), 0).sum(2)
            return StraightThrough()(ops.minimum(losses, LARGEST_LOSS), losses)
        if p.mining_type == p.NONE:  # the fork then gives a prior with no match no class at all
            targets = targets & (last >= 0)[..., None]
        if self._groups > 1 and not p.map_object_to_agnostic:
            targets = (marked >= 0).transpose((0, 2, 1))
        return ops.sigmoid_cross_entropy(scores, targets.astype(FLOAT32), reduction="none").sum(2)

    def _mined(
        self, hardness: Tensor, objects: Objects, matches: Matches, usable: Tensor, offsets: Tensor
    ) -> Tensor:
        """A mask of the priors that count in the loss."""
        p, positive = self._p, matches.rows >= 0
        eligible = self.candidates
        if p.mining_type == p.MAX_NEGATIVE:
            eligible = eligible & usable & ~positive & (matches.overlaps < p.neg_overlap)
        hardness = ops.where(eligible, hardness, -math.inf)
        if p.HasField("nms_param") and p.nms_param.nms_threshold > 0:
            boxes = self.priors if p.use_prior_for_nms else self.moved(self.priors, offsets)
            hardness = unsuppressed(hardness, boxes, p.nms_param)
        if p.mining_type == p.MAX_NEGATIVE:
            quota = positive.astype(FLOAT32).sum(1, keepdims=True) * p.neg_pos_ratio
            return positive | among_best(hardness, quota)
        sizes = ScatterAdd(0, hardness.shape[0])(objects.counted.astype(FLOAT32), objects.groups)
        return among_best(hardness, p.sample_size) & usable & (sizes > 0)[:, None]


def _check_settings(ctx: LayerContext) -> None:
    p = ctx.proto.multibox_loss_param
    require_positive(ctx, _BLOCK, "num_classes")
    mines = p.mining_type != p.NONE
    if p.HasField("do_neg_mining") and p.do_neg_mining != mines:
        raise ctx.error(
            "do_neg_mining and mining_type disagree", f"{_BLOCK}.do_neg_mining", "keep mining_type"
        )
    if mines and not p.share_location:
        fix = "set share_location, or mining_type: NONE"
        raise ctx.error("mining needs one box for all classes", f"{_BLOCK}.share_location", fix)
    if p.mining_type == p.HARD_EXAMPLE:
        require_positive(ctx, _BLOCK, "sample_size")
    if p.conf_loss_type == p.SOFTMAX and p.background_label_id >= p.num_classes:
        message = f"background_label_id is {p.background_label_id}, of {p.num_classes} classes"
        raise ctx.error(message, f"{_BLOCK}.background_label_id", "raise num_classes")


def any_labels(shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """The bottoms' shapes for the first build, when the labels' may be a placeholder."""
    return [*shapes[:3], (1, 1, 1, 8), *shapes[4:]]


@layer("MultiBoxLoss", 4, 1, loss=True, constants=[2, 3], first_shapes=any_labels)
def multibox_loss(ctx: LayerContext, *bottoms: Tensor) -> Tensor:
    return MultiBox(ctx, *bottoms).loss()
