"""`dragonlite convert_imageset`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, TypeAlias

import typer

from dragonlite.backends.cpu.run.threads import thread_count
from dragonlite.base.files import missing_file, read_bytes
from dragonlite.base.progress import tracked
from dragonlite.caffe.data.image_list import ListedImage, read_image_list
from dragonlite.caffe.data.images import decode_image, encode_image, image_format
from dragonlite.caffe.data.resize import resize
from dragonlite.caffe.data.source import naming
from dragonlite.caffe.data.writing import new_database
from dragonlite.cli import flags, messages
from dragonlite.errors import FileError, FormatError, ShapeError
from dragonlite.graph.seeds import new_generator
from dragonlite.proto import caffe_pb2

#: A serialised Datum, and the shape of its image.
_Converted: TypeAlias = tuple[bytes, tuple[int, ...]]

_IMAGES_AT_ONCE = 64


def convert_imageset(
    root: Annotated[str, typer.Argument(metavar="ROOT/", help="Goes before each listed path.")],
    listing: Annotated[str, typer.Argument(metavar="LIST", help="Lines of `path label`.")],
    database: Annotated[str, typer.Argument(metavar="DB", help="It must not exist yet.")],
    backend: flags.Backend = flags.Database.LMDB,
    gray: Annotated[bool, typer.Option("--gray/--nogray", help="Store one channel.")] = False,
    shuffle: Annotated[
        bool, typer.Option("--shuffle/--noshuffle", help="Store in a random order.")
    ] = False,
    resize_height: Annotated[
        int,
        typer.Option("--resize_height", metavar="N", help="Stretch images to this height."),
    ] = 0,
    resize_width: Annotated[
        int,
        typer.Option("--resize_width", metavar="N", help="Stretch images to this width."),
    ] = 0,
    check_size: Annotated[
        bool, typer.Option("--check_size/--nocheck_size", help="Fail if the images' sizes differ.")
    ] = False,
    encoded: Annotated[
        bool, typer.Option("--encoded/--noencoded", help="Store image files, not raw pixels.")
    ] = False,
    encode_type: Annotated[
        str, typer.Option("--encode_type", metavar="png|jpg", help="Store files of this format.")
    ] = "",
) -> None:
    """Store listed images in a new database. One that cannot be read is skipped, with a warning."""
    size = resize_height, resize_width
    if min(size) <= 0:
        if max(size) > 0:
            message = (
                "as in Caffe, nothing is resized without both --resize_height and --resize_width"
            )
            warnings.warn(message, stacklevel=1)
        size = 0, 0
    if encode_type and not image_format(encode_type):
        raise FormatError(f"--encode_type is {encode_type!r}", fix="use png or jpg")
    images = read_image_list(listing, root)
    if not any(os.path.isfile(image.path) for image in images):
        with naming(f"no listed image exists; {images[0].location}"):
            raise missing_file(images[0].path, "image")
    if shuffle:
        messages.note("Shuffling data")
        images = [images[index] for index in new_generator().permutation(len(images))]
    messages.note(f"A total of {len(images)} images.")

    convert = _Converter(not gray, size, encoded or bool(encode_type), encode_type)
    digits, count = max(8, len(str(len(images)))), 0
    first: tuple[int, ...] | None = None
    with new_database(database, backend) as put:
        converted = tracked(_in_parallel(convert, images), "Converting images", len(images))
        for index, (image, future) in enumerate(converted):
            try:
                record, shape = future.result()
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
            put(b"%0*d_%s" % (digits, index, os.fsencode(image.name)), record)
            count += 1
            if count % 1000 == 0 and index + 1 < len(images):
                messages.log_only(f"Processed {count} files.")
        if not count:
            raise FormatError(f"no image in {listing!r} can be read", fix="see the warnings above")
    messages.result(f"Processed {count} files.")
    if count < len(images):
        warnings.warn(f"{len(images) - count} of {len(images)} images were skipped", stacklevel=1)


@dataclass(frozen=True)
class _Converter:
    color: bool
    #: Zeros leave each image its own.
    size: tuple[int, int]
    encoded: bool
    encode_type: str

    def __call__(self, entry: ListedImage) -> _Converted:
        content = read_bytes(entry.path, "image")
        with naming(repr(entry.path)):
            image = decode_image(content, self.color)
        if any(self.size):
            image = resize(image, *self.size)
        datum = caffe_pb2.Datum(label=entry.label, encoded=self.encoded)
        if not self.encoded:
            datum.channels, datum.height, datum.width = image.shape
            datum.data = image.tobytes()
            return datum.SerializeToString(), image.shape
        own = image_format(os.path.splitext(entry.name)[1])
        wanted = image_format(self.encode_type) or own or "PNG"
        # As in Caffe, a file is kept as it is only if no type is asked for.
        as_it_is = own and not self.encode_type and not any(self.size)
        as_it_is = as_it_is and (self.color or len(decode_image(content)) == 1)
        datum.data = content if as_it_is else encode_image(image, wanted)
        return datum.SerializeToString(), image.shape


def _in_parallel(
    convert: _Converter, images: Sequence[ListedImage]
) -> Iterator[tuple[ListedImage, Future[_Converted]]]:
    with ThreadPoolExecutor(thread_count()) as pool:
        for start in range(0, len(images), _IMAGES_AT_ONCE):
            group = images[start : start + _IMAGES_AT_ONCE]
            yield from [(image, pool.submit(convert, image)) for image in group]
