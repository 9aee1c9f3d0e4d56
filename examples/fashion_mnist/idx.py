"""Reads the IDX files in which MNIST and Fashion-MNIST are published."""

from __future__ import annotations

import gzip
import lzma
import math
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dragonlite.errors import FormatError, MissingFileError

UNSIGNED_BYTES = b"\x00\x00\x08"
DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"\xfd7": lzma.decompress,
}


def read_split(folder: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The NCHW images and the labels of "train" or "t10k"."""
    images = read_idx(find(folder, f"{split}-images", "idx3-ubyte"), axes=3)
    labels = read_idx(find(folder, f"{split}-labels", "idx1-ubyte"), axes=1)
    return images[:, np.newaxis], labels


def find(folder: Path, stem: str, kind: str) -> Path:
    # Some unpackers put a dot before the kind.
    for name in (f"{stem}-{kind}", f"{stem}.{kind}"):
        for suffix in ("", ".gz", ".xz"):
            if (path := folder / f"{name}{suffix}").is_file():
                return path
    raise MissingFileError(
        f"{folder} has no {stem}-{kind}, plain or as .gz or .xz",
        fix="name the folder that holds the data set's four IDX files",
    )


def read_idx(path: Path, axes: int) -> NDArray[np.uint8]:
    content = path.read_bytes()
    fix = "download it again"
    # Told by content, because browsers unpack a download without renaming it.
    if decompress := DECOMPRESSORS.get(content[:2]):
        try:
            content = decompress(content)
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise FormatError(f"{path} cannot be unpacked: {error}", fix=fix) from None

    header_size = 4 + 4 * axes
    if content[:4] != UNSIGNED_BYTES + bytes([axes]) or len(content) < header_size:
        raise FormatError(f"{path} is not an IDX file of bytes with {axes} axes", fix=fix)
    shape = tuple(np.frombuffer(content, ">u4", count=axes, offset=4).tolist())
    values = np.frombuffer(content, np.uint8, offset=header_size)
    if values.size != math.prod(shape):
        raise FormatError(f"{path} has shape {shape}, but {values.size:,} values", fix=fix)
    return values.reshape(shape)
