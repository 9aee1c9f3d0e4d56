"""What `convert_imageset` and `convert_annoset` share: their flags, and storing images."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, TypeAlias

import typer

from dragonlite.backends.cpu.run.threads import thread_count
from dragonlite.base.files import missing_file, read_bytes
from dragonlite.base.progress import tracked
from dragonlite.caffe.data.image_list import ListedImage
from dragonlite.caffe.data.images import decode_image, encode_image, image_format
from dragonlite.caffe.data.resize import resize
from dragonlite.caffe.data.source import naming
from dragonlite.caffe.data.writing import new_database
from dragonlite.cli import messages
from dragonlite.errors import FileError, FormatError, ShapeError
from dragonlite.graph.seeds import new_generator
from dragonlite.proto import Message, caffe_pb2

Root = Annotated[str, typer.Argument(metavar="ROOT/", help="Goes before each listed path.")]
NewDatabase = Annotated[str, typer.Argument(metavar="DB", help="It must not exist yet.")]
Gray = Annotated[bool, typer.Option("--gray/--nogray", help="Store one channel.")]
Shuffle = Annotated[bool, typer.Option("--shuffle/--noshuffle", help="Store in a random order.")]
Height = Annotated[
    int, typer.Option("--resize_height", metavar="N", help="Stretch images to this height.")
]
Width = Annotated[
    int, typer.Option("--resize_width", metavar="N", help="Stretch images to this width.")
]
CheckSize = Annotated[
    bool, typer.Option("--check_size/--nocheck_size", help="Fail if the images' sizes differ.")
]
Encoded = Annotated[
    bool, typer.Option("--encoded/--noencoded", help="Store image files, not raw pixels.")
]
EncodeType = Annotated[
    str, typer.Option("--encode_type", metavar="png|jpg", help="Store files of this format.")
]

#: A Datum, the shape of its image, and the height and width that the file had.
_Converted: TypeAlias = tuple[Message, tuple[int, ...], tuple[int, int]]
#: Makes the record to store, from a listed image, its Datum, and the file's height and width.
Wrapper: TypeAlias = Callable[[ListedImage, Message, tuple[int, int]], Message]

_IMAGES_AT_ONCE = 64


@dataclass(frozen=True)
class Converter:
    """Makes a Datum of a listed image."""

    color: bool
    height: int
    width: int
    encoded: bool
    encode_type: str
    #: Bounds on the shorter side and on the longer, which take the place of `height` and `width`.
    min_dim: int = 0
    max_dim: int = 0

    def __post_init__(self) -> None:
        if (self.height > 0) != (self.width > 0):
            message = (
                "as in Caffe, nothing is resized without both --resize_height and --resize_width"
            )
            warnings.warn(message, stacklevel=1)
        if self.encode_type and not image_format(self.encode_type):
            raise FormatError(f"--encode_type is {self.encode_type!r}", fix="use png or jpg")

    def _new_size(self, height: int, width: int) -> tuple[int, int] | None:
        if max(self.min_dim, self.max_dim) <= 0:
            return (self.height, self.width) if min(self.height, self.width) > 0 else None
        scale = max(self.min_dim / min(height, width), 1)
        if 0 < self.max_dim < int(scale * max(height, width)):
            scale = self.max_dim / max(height, width)
        return max(round(height * scale), 1), max(round(width * scale), 1)

    def __call__(self, entry: ListedImage) -> _Converted:
        content = read_bytes(entry.path, "image")
        with naming(repr(entry.path)):
            image = decode_image(content, self.color)
        original = image.shape[1], image.shape[2]
        if size := self._new_size(*original):
            image = resize(image, *size)
        datum = caffe_pb2.Datum(label=entry.label, encoded=self.encoded or bool(self.encode_type))
        if not datum.encoded:
            datum.channels, datum.height, datum.width = image.shape
            datum.data = image.tobytes()
            return datum, image.shape, original
        own = image_format(os.path.splitext(entry.name)[1])
        wanted = image_format(self.encode_type) or own or "PNG"
        # As in Caffe, a file is kept as it is only if no type is asked for.
        as_it_is = own and not self.encode_type and not size
        as_it_is = as_it_is and (self.color or len(decode_image(content)) == 1)
        datum.data = content if as_it_is else encode_image(image, wanted)
        return datum, image.shape, original


def store_images(
    images: Sequence[ListedImage],
    convert: Converter,
    database: str,
    backend: str,
    *,
    shuffle: bool,
    check_size: bool,
    wrap: Wrapper | None = None,
) -> None:
    """Write a new database. An image that cannot be read is skipped, with a warning."""
    if not any(os.path.isfile(image.path) for image in images):
        with naming(f"no listed image exists; {images[0].location}"):
            raise missing_file(images[0].path, "image")
    if shuffle:
        messages.note("Shuffling data")
        images = [images[index] for index in new_generator().permutation(len(images))]
    messages.note(f"A total of {len(images)} images.")

    digits, count = max(8, len(str(len(images)))), 0
    first: tuple[int, ...] | None = None
    with new_database(database, backend) as put:
        converted = tracked(_in_parallel(convert, images), "Converting images", len(images))
        for index, (image, future) in enumerate(converted):
            try:
                datum, shape, size = future.result()
            except (FileError, FormatError) as error:
                warnings.warn(f"{image.location}: skipped: {error.message}", stacklevel=1)
                continue
            first = first or shape
            if check_size and shape != first:
                raise ShapeError(
                    f"{image.location}: {image.name!r} has shape {shape},"
                    f" but the first has {first}",
                    fix="give --resize_height and --resize_width, or leave out --check_size",
                )
            record = (wrap(image, datum, size) if wrap else datum).SerializeToString()
            put(b"%0*d_%s" % (digits, index, os.fsencode(image.name)), record)
            count += 1
            if count % 1000 == 0 and index + 1 < len(images):
                messages.log_only(f"Processed {count} files.")
        if not count:
            listing = images[0].location.rpartition(":")[0]
            raise FormatError(f"no image in {listing!r} can be read", fix="see the warnings above")
    messages.result(f"Processed {count} files.")
    if count < len(images):
        warnings.warn(f"{len(images) - count} of {len(images)} images were skipped", stacklevel=1)


def _in_parallel(
    convert: Converter, images: Sequence[ListedImage]
) -> Iterator[tuple[ListedImage, Future[_Converted]]]:
    with ThreadPoolExecutor(thread_count()) as pool:
        for start in range(0, len(images), _IMAGES_AT_ONCE):
            group = images[start : start + _IMAGES_AT_ONCE]
            yield from [(image, pool.submit(convert, image)) for image in group]
