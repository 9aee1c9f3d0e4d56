"""SSD's random expansions and crops, which move an image's objects along with it."""

from __future__ import annotations

import math

import numpy as np

from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.transform import ImageTransform, Window, on_canvas
from dragonlite.caffe.forks.boxes import area, centred, overlaps, shared_area
from dragonlite.caffe.forks.ssd.images import Image, distorted, filled_share, noise_step, resized
from dragonlite.core.memory import Array
from dragonlite.errors import NetError
from dragonlite.proto import Message

#: An image's objects are rows of (class, instance, left, top, right, bottom, difficult).
BOX = np.s_[:, 2:6]


class Augmentation:
    """All that an AnnotatedData layer does to one image. Other forks replace some methods."""

    def __init__(self, layer: Message, phase: int, own: str = ""):
        self.settings = layer.transform_param
        self.samplers = layer.annotated_data_param.batch_sampler
        own += " resize_param noise_param distort_param expand_param emit_constraint"
        self._transform = ImageTransform(self.settings, phase, own)
        for each in (x.sampler for x in self.samplers):
            scales = 0 < each.min_scale <= each.max_scale <= 1
            if not (scales and 0 < each.min_aspect_ratio <= each.max_aspect_ratio < math.inf):
                fix = "keep 0 < min_scale <= max_scale <= 1, and 0 < min_aspect_ratio <= the most"
                raise NetError("a batch_sampler's range is empty or too wide", fix=fix)

    def __call__(
        self, image: Image, objects: Array, rng: np.random.Generator, place: Place
    ) -> tuple[Array, Array]:
        p, resizing = self.settings, self.resizing(place)
        if p.HasField("distort_param"):
            image = distorted(image, p.distort_param, rng)
        if p.HasField("expand_param"):
            image, objects = self._expanded(image, objects, rng)
        if len(crops := self.crops(image.shape[1:], objects[BOX], rng, resizing)):
            image, objects = self._cropped(image, objects, crops[rng.integers(len(crops))])
        height, width = image.shape[1:]
        if resizing is not None:
            image, objects = resized(image, resizing, rng), objects.copy()
            objects[BOX] = objects[BOX].clip(0, 1)
            if resizing.resize_mode == resizing.FIT_LARGE_SIZE_AND_PAD:
                share = filled_share(resizing, height, width)
                objects[BOX] = objects[BOX] * share + (1 - share) / 2
        if p.HasField("noise_param"):
            image = noise_step(image, p, rng)
        image = self._transform.prepared(image, rng)
        top, left, *sides, mirrored = window = self._transform.window(image.shape, rng)
        frame = np.array([left, top, left + sides[1], top + sides[0]]) / (image.shape[:0:-1] * 2)
        objects = self._seen_in(frame.astype(np.float32), objects, (height, width))
        if mirrored:
            objects[:, [2, 4]] = 1 - objects[:, [4, 2]]
        fitted = resizing is not None and resizing.resize_mode == resizing.FIT_SMALL_SIZE
        if resizing is not None and fitted and resizing.height_scale and resizing.width_scale:
            objects[BOX] *= [sides[1] / resizing.width_scale, sides[0] / resizing.height_scale] * 2
        return self._transform.applied(image, window), objects

    def resizing(self, place: Place) -> Message | None:
        """The `ResizeParameter` of this batch."""
        return self.settings.resize_param if self.settings.HasField("resize_param") else None

    def crops(
        self,
        size: tuple[int, ...],
        boxes: Array,
        rng: np.random.Generator,
        resizing: Message | None,
    ) -> Array:
        """The crops that the samplers offer, of which one is taken."""
        found = [np.empty((0, 4), np.float32)]
        for each in (x for x in self.samplers if x.use_original_image):
            sides = self.crop_sides(each.sampler, each.max_trials, size, rng).clip(0, 1)
            first = rng.random(sides.shape) * (1 - sides)
            trials = np.hstack([first, first + sides]).astype(np.float32)
            good = trials[_satisfy(trials, boxes, each.sample_constraint)]
            found.append(good[: each.max_sample] if each.HasField("max_sample") else good)
        return np.concatenate(found)

    def crop_sides(
        self, p: Message, count: int, size: tuple[int, ...], rng: np.random.Generator
    ) -> Array:
        """Rows of (width, height), in shares of the image."""
        scale = rng.uniform(p.min_scale, p.max_scale, count)
        ratio = rng.uniform(p.min_aspect_ratio, p.max_aspect_ratio, count).clip(scale**2, scale**-2)
        return np.stack([scale * np.sqrt(ratio), scale / np.sqrt(ratio)], 1)

    def emits(self, frame: Array, boxes: Array, size: tuple[int, ...]) -> Array:
        """Which of the boxes, in an image of this size, `emit_constraint` keeps in a crop."""
        p = self.settings.emit_constraint
        if p.emit_type == p.MIN_OVERLAP:
            return np.asarray(shared_area(boxes, frame) > area(boxes) * p.emit_overlap)
        centres = centred(boxes)[:, :2]
        return np.asarray(((centres >= frame[:2]) & (centres <= frame[2:])).all(1))

    def _seen_in(self, frame: Array, objects: Array, size: tuple[int, ...]) -> Array:
        """A copy of the objects that `frame` keeps, with boxes relative to the frame."""
        kept = (
            self.emits(frame, objects[BOX], size)
            if self.settings.HasField("emit_constraint")
            else True
        )
        moved = objects.copy()
        moved[BOX] = (
            (objects[BOX] - np.tile(frame[:2], 2)) / np.tile(frame[2:] - frame[:2], 2)
        ).clip(0, 1)
        return moved[kept & (moved[:, 4:6] > moved[:, 2:4]).all(1)]

    def _expanded(
        self, image: Image, objects: Array, rng: np.random.Generator
    ) -> tuple[Image, Array]:
        p, size = self.settings.expand_param, image.shape[1:]
        if rng.random() > p.prob or p.max_expand_ratio < 1.01:
            return image, objects
        ratio = rng.uniform(1, p.max_expand_ratio)
        height, width = int(size[0] * ratio), int(size[1] * ratio)
        top, left = int(rng.uniform(0, height - size[0])), int(rng.uniform(0, width - size[1]))
        frame = np.array([-left, -top, width - left, height - top]) / (size[::-1] * 2)
        canvas = on_canvas(image, (height, width), (top, left), self._transform.mean_color)
        return canvas, self._seen_in(frame.astype(np.float32), objects, size)

    def _cropped(self, image: Image, objects: Array, frame: Array) -> tuple[Image, Array]:
        frame, size = frame.clip(0, 1), image.shape[1:]
        left, top, right, bottom = frame * np.array(size[::-1] * 2, np.float32)
        sides = max(int(bottom - top), 1), max(int(right - left), 1)
        window = Window(min(int(top), size[0] - 1), min(int(left), size[1] - 1), *sides, False)
        return window.of(image), self._seen_in(frame, objects, size)


def _satisfy(crops: Array, boxes: Array, p: Message) -> Array:
    """For each crop, whether one of the objects meets every constraint."""
    if not (limits := {field.name: value for field, value in p.ListFields()}):
        return np.ones(len(crops), bool)
    shared = shared_area(crops[:, None], boxes)
    measures = {
        "jaccard_overlap": overlaps(crops[:, None], boxes),
        "sample_coverage": shared / area(crops)[:, None].clip(1e-12),
        "object_coverage": shared / area(boxes).clip(1e-12),
    }
    met = [
        (values >= limits.get(f"min_{name}", 0)) & (values <= limits.get(f"max_{name}", math.inf))
        for name, values in measures.items()
    ]
    return np.asarray(np.all(met, 0).any(1))
