"""Files of detections, for the scorers of the VOC, COCO and ILSVRC benchmarks."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from dragonlite.base.files import atomic_write, write_failure
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.forks.ssd.tables import in_pixels, read_label_map, read_sizes
from dragonlite.core.memory import Array
from dragonlite.errors import NetError, blaming, warn
from dragonlite.proto import Message

_FORMATS = ("VOC", "COCO", "ILSVRC")


class _Found(NamedTuple):
    image: str
    label: int
    score: float
    #: Left, top, width and height, in pixels.
    box: list[float]

    def line(self, *label: int) -> str:
        left, top, width, height = map(int, self.box)
        words = self.image, *label, f"{self.score:g}", left, top, left + width, top + height
        return " ".join(map(str, words)) + "\n"


class ResultFiles:
    """Collects detections, and writes them out after each `num_test_image` images."""

    def __init__(self, settings: Message, classes: Sequence[int] | None):
        """If `classes` is None, they are all of the label map's but 0, the background."""
        self._settings, self._sizes = settings, read_sizes(settings.name_size_file)
        self._count = settings.num_test_image or len(self._sizes)
        if self._count > len(self._sizes):
            message = f"num_test_image is {self._count}, but only {len(self._sizes)} are listed"
            raise NetError(message, fix="list every test image in name_size_file")
        names = {item.label: item.name for item in read_label_map(settings.label_map_file)}
        classes = [label for label in names if label] if classes is None else classes
        if missing := [label for label in classes if label not in names]:
            message = f"the label map {settings.label_map_file!r} has no label {missing[0]}"
            raise NetError(message, fix="add an item for each class")
        self._names = {label: names[label] for label in classes}
        self._seen, self._found = 0, list[_Found]()

    def add(self, rows: Array, images: int) -> None:
        """Take the rows of (image, label, score, box) of the next batch, of `images` images."""
        for image in range(images):
            size, own = self._sizes[self._seen], rows[rows[:, 0] == image]
            boxes = in_pixels(own[:, 3:7], size, self._settings.resize_param).astype(float)
            boxes[:, 2:] -= boxes[:, :2]
            for (label, score), box in zip(
                own[:, 1:3].tolist(), boxes.round(2).tolist(), strict=True
            ):
                self._found.append(_Found(size.name, int(label), score, box))
            self._seen = (self._seen + 1) % self._count
            if not self._seen:
                found, self._found = self._found, []
                self._write(found)

    def _write(self, found: Sequence[_Found]) -> None:
        settings = self._settings
        for ending, text in self._texts(found).items():
            path = os.path.join(settings.output_directory, settings.output_name_prefix + ending)
            try:
                os.makedirs(settings.output_directory, exist_ok=True)
            except OSError as error:
                raise write_failure(path, error) from None
            with atomic_write(path) as file:
                file.write(text.encode("utf-8", "surrogateescape"))

    def _texts(self, found: Sequence[_Found]) -> dict[str, str]:
        """What goes into each file, by the end of its name."""
        if self._settings.output_format == "ILSVRC":
            return {".txt": "".join(x.line(x.label) for x in found)}
        if self._settings.output_format == "VOC":
            lines: dict[int, list[str]] = {label: [] for label in self._names}
            for x in found:
                lines[x.label].append(x.line())
            # A class's name must not lead out of the folder.
            names = {label: re.sub(r"[/\\]", "_", name) for label, name in self._names.items()}
            return {f"{names[label]}.txt": "".join(lines[label]) for label in lines}
        records = [
            {
                "image_id": _as_id(x.image),
                "category_id": _as_id(self._names[x.label]),
                "bbox": x.box,
                "score": x.score,
            }
            for x in found
        ]
        return {".json": json.dumps(records, indent=1) + "\n"}


def _as_id(text: str) -> int | str:
    return int(text) if text.isascii() and text.isdecimal() else text


def detection_files(ctx: LayerContext) -> ResultFiles | None:
    """The writer of a DetectionOutput layer."""
    p = ctx.proto.detection_output_param
    classes = [label for label in range(p.num_classes) if label != p.background_label_id]
    return result_files(ctx, "detection_output_param", classes)


def result_files(
    ctx: LayerContext, block: str, classes: Sequence[int] | None = None
) -> ResultFiles | None:
    """The writer that the block's `save_output_param` asks for, if it has all that it needs.

    Published nets name their authors' own files there, and must still run.
    """
    p, field = getattr(ctx.proto, block), f"{block}.save_output_param"
    settings = p.save_output_param
    if not settings.output_directory:
        return None
    lacking = [
        x for x in ("label_map_file", "name_size_file") if not os.path.isfile(getattr(settings, x))
    ]
    if lacking or settings.output_format not in _FORMATS:
        problem = f"its {lacking[0]} is not here" if lacking else "it has no known output_format"
        fix = f"set both files, and an output_format of {', '.join(_FORMATS)}; or remove the block"
        warn(f"{ctx.origin(field)}: save_output_param has no effect, since {problem}", fix)
        return None
    with blaming(ctx.origin(field)):
        return ResultFiles(settings, classes)
