"""Files of the objects in one image: VOC's XML, COCO's JSON, and lines of text."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from dragonlite.base.files import read_lines
from dragonlite.caffe.data.image_list import read_fields, whole_number
from dragonlite.errors import FormatError, did_you_mean, warn
from dragonlite.proto import Message


class Annotated(NamedTuple):
    #: A name in the label map, or the label itself.
    kind: str | int
    #: (left, top, right, bottom), in pixels.
    box: tuple[float, ...]
    difficult: bool = False


#: The (height, width) that a file gives its image, if any, and its objects.
_Content = tuple[tuple[float, float] | None, list[Annotated]]


def _read_text(path: str) -> str:
    return "\n".join(read_lines(path, "annotation")).strip()


def _text(element: ElementTree.Element, path: str) -> str:
    if (text := element.findtext(path)) is None:
        raise KeyError(path)
    return text.strip()


def _read_xml(path: str) -> _Content:
    root = ElementTree.fromstring(_read_text(path))
    if root.tag != "annotation":
        raise KeyError("annotation")
    objects = [
        Annotated(
            _text(x, "name"),
            tuple(float(_text(x, f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax")),
            x.findtext("difficult", "").strip() == "1",
        )
        for x in root.findall("object")
    ]
    if root.find("size") is None:
        return None, objects
    return (float(_text(root, "size/height")), float(_text(root, "size/width"))), objects


def _read_json(path: str) -> _Content:
    content, objects = json.loads(_read_text(path)), []
    for x in content["annotation"]:
        left, top, width, height = map(float, x["bbox"])
        box = left, top, left + width, top + height
        objects.append(Annotated(str(x["category_id"]), box, bool(int(x.get("iscrowd", 0)))))
    image = content.get("image", {})
    return (float(image["height"]), float(image["width"])) if "height" in image else None, objects


def _read_txt(path: str) -> _Content:
    if not os.path.getsize(path) or not _read_text(path):
        return None, []
    form = "label xmin ymin xmax ymax"
    lines = read_fields(path, "annotation", form, whole_number, float, float, float, float)
    return None, [Annotated(fields[0], tuple(fields[1:])) for _, fields in lines]


_READERS: dict[str, Callable[[str], _Content]] = {
    "xml": _read_xml,
    "json": _read_json,
    "txt": _read_txt,
}


def _objects(path: str, form: str, size: tuple[int, int]) -> Iterator[Annotated]:
    """A file's objects, with boxes in shares of an image whose (height, width) is `size`."""
    try:
        stated, objects = _READERS[form](path)
    except FormatError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, ElementTree.ParseError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        fix = "check --label_type. A COCO file must be split into one for each image"
        raise FormatError(f"{path!r} is no {form} annotation: {problem}", fix=fix) from None
    height, width = stated if stated and min(stated) > 0 else size
    if (height, width) != size:
        message = (
            f"{path!r} is for {width:g}x{height:g} pixels, but the image has {size[1]}x{size[0]}"
        )
        warn(message, "correct its size, unless the image was resized later")
    for x in objects:
        box = np.array(x.box, np.float32) / np.array([width, height] * 2, np.float32)
        if not np.isfinite(box).all():
            raise FormatError(f"{path!r} has the box {x.box}", fix="give four finite numbers")
        if box.min() < 0 or box.max() > 1 or (box[:2] > box[2:]).any():
            warn(f"{path!r}: the box {x.box} leaves the image or is reversed", "correct it")
        yield x._replace(box=tuple(box.tolist()))


def annotate(
    datum: Message, path: str, form: str, size: tuple[int, int], labels: Mapping[str, int]
) -> None:
    """Add the objects of the file at `path` to an AnnotatedDatum. `form` is xml, json or txt."""
    groups: dict[int, Message] = {}
    for kind, box, difficult in _objects(path, form, size):
        if isinstance(kind, str) and kind not in labels:
            fix = did_you_mean(kind, labels) or "add it to the label map"
            raise FormatError(f"{path!r} has an object of the unknown class {kind!r}", fix=fix)
        label = labels[kind] if isinstance(kind, str) else kind
        if label not in groups:
            groups[label] = datum.annotation_group.add(group_label=label)
        annotations = groups[label].annotation
        bbox = annotations.add(instance_id=len(annotations)).bbox
        bbox.xmin, bbox.ymin, bbox.xmax, bbox.ymax = box
        bbox.difficult = difficult
