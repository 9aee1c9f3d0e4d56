"""`dragonlite convert_annoset`."""

from __future__ import annotations

import os
from enum import StrEnum, auto
from typing import Annotated

import typer

from dragonlite.base.files import missing_file
from dragonlite.caffe.data.image_list import ListedImage, read_fields, read_image_list, under
from dragonlite.caffe.data.source import naming
from dragonlite.cli import converting, flags
from dragonlite.errors import ArgumentError, warn
from dragonlite.proto import Message, caffe_pb2


class Task(StrEnum):
    CLASSIFICATION = auto()
    DETECTION = auto()


class Form(StrEnum):
    XML = auto()
    JSON = auto()
    TXT = auto()


def convert_annoset(
    root: converting.Root,
    listing: Annotated[
        str,
        typer.Argument(metavar="LIST", help="Lines of `image annotation`, or of `image label`."),
    ],
    database: converting.NewDatabase,
    anno_type: Annotated[
        Task,
        typer.Option("--anno_type", help="What follows each listed image: a label, or a file."),
    ] = Task.CLASSIFICATION,
    label_type: Annotated[
        Form, typer.Option("--label_type", help="VOC's, COCO's, or `label xmin ymin xmax ymax`.")
    ] = Form.XML,
    label_map_file: Annotated[
        str,
        typer.Option("--label_map_file", metavar="FILE", help="The label of each class's name."),
    ] = "",
    check_label: Annotated[
        bool, typer.Option("--check_label/--nocheck_label", help="Fail if two names share a label.")
    ] = False,
    min_dim: Annotated[
        int, typer.Option("--min_dim", metavar="N", help="Enlarge the shorter side to this.")
    ] = 0,
    max_dim: Annotated[
        int, typer.Option("--max_dim", metavar="N", help="Shrink the longer side to this.")
    ] = 0,
    backend: flags.Backend = flags.Database.LMDB,
    gray: converting.Gray = False,
    shuffle: converting.Shuffle = False,
    resize_height: converting.Height = 0,
    resize_width: converting.Width = 0,
    check_size: converting.CheckSize = False,
    encoded: converting.Encoded = False,
    encode_type: converting.EncodeType = "",
) -> None:
    """Store listed images and their objects in a new database, for SSD's AnnotatedData."""
    convert = converting.Converter(
        not gray, resize_height, resize_width, encoded, encode_type, min_dim, max_dim
    )
    wrap: converting.Wrapper = _without_objects
    if anno_type is Task.CLASSIFICATION:
        with naming("without --anno_type=detection, a label must follow each image"):
            images = read_image_list(listing, root)
    else:
        lines = read_fields(listing, "list", "image annotation", str, str)
        images = [ListedImage(name, under(root, name), -1, place) for place, (name, _) in lines]
        files = {place: under(root, name) for place, (_, name) in lines}
        wrap = _annotator(files, label_type, label_map_file, check_label)
    converting.store_images(
        images, convert, database, backend, shuffle=shuffle, check_size=check_size, wrap=wrap
    )


def _without_objects(image: ListedImage, datum: Message, size: tuple[int, int]) -> Message:
    return caffe_pb2.AnnotatedDatum(datum=datum)


def _annotator(
    files: dict[str, str], form: Form, label_map: str, check_label: bool
) -> converting.Wrapper:
    """A function that adds an image's objects to its Datum.

    `files` has the path of each image's annotation, by the image's location in the list.
    """
    from dragonlite.caffe.forks.ssd.annotations import annotate
    from dragonlite.caffe.forks.ssd.tables import read_label_map

    if not label_map and form is not Form.TXT:
        raise ArgumentError(f"{form} annotations name their classes", fix="give --label_map_file")
    items = read_label_map(label_map, shared_labels=not check_label) if label_map else []
    labels = {item.name: item.label for item in items}
    if not any(map(os.path.isfile, files.values())):
        place, path = next(iter(files.items()))
        with naming(f"no listed annotation exists; {place}"):
            raise missing_file(path, "annotation")

    def wrap(image: ListedImage, datum: Message, size: tuple[int, int]) -> Message:
        annotated = caffe_pb2.AnnotatedDatum(datum=datum, type=caffe_pb2.AnnotatedDatum.BBOX)
        if os.path.exists(path := files[image.location]):
            with naming(image.location):
                annotate(annotated, path, form, size, labels)
        else:
            message = f"{image.location}: there is no {path!r}, so the image has no objects"
            warn(message, "correct the path, or write a file that lists none")
        return annotated

    return wrap
