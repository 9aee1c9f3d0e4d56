"""`dragonlite convert_imageset`."""

from __future__ import annotations

from typing import Annotated

import typer

from dragonlite.caffe.data.image_list import read_image_list
from dragonlite.cli import converting, flags


def convert_imageset(
    root: converting.Root,
    listing: Annotated[str, typer.Argument(metavar="LIST", help="Lines of `path label`.")],
    database: converting.NewDatabase,
    backend: flags.Backend = flags.Database.LMDB,
    gray: converting.Gray = False,
    shuffle: converting.Shuffle = False,
    resize_height: converting.Height = 0,
    resize_width: converting.Width = 0,
    check_size: converting.CheckSize = False,
    encoded: converting.Encoded = False,
    encode_type: converting.EncodeType = "",
) -> None:
    """Store listed images in a new database. One that cannot be read is skipped, with a warning."""
    convert = converting.Converter(not gray, resize_height, resize_width, encoded, encode_type)
    images = read_image_list(listing, root)
    converting.store_images(
        images, convert, database, backend, shuffle=shuffle, check_size=check_size
    )
