"""Opening, reading and writing files, with errors that say how to put things right."""

from __future__ import annotations

import codecs
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from typing import BinaryIO, TypeAlias

from dragonlite.base.limits import require_memory, size_text
from dragonlite.errors import (
    Error,
    FileError,
    FormatError,
    LimitError,
    MissingFileError,
    did_you_mean,
)

StrPath: TypeAlias = str | os.PathLike[str]

_MAX_STREAM_BYTES = 2 << 30  # the most that protobuf, and so Caffe, reads

# All but white space, and the escape that starts a terminal's colour codes.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
# The caffemodel of a net with an empty name starts as UTF-16 does, but does not go on in ASCII.
_NAMELESS_CAFFEMODEL = re.compile(rb"\n\0.[^\0]", re.DOTALL)
_SAMPLED_BYTES = 1024
# In search of a misspelt file: the most names to list, and to compare letter by letter.
_MOST_LISTED, _MOST_COMPARED = 5000, 100

# What a file turns out to be when a download or a checkout went wrong: the lower-case starts that
# give it away, its description, and the remedy.
_IMPOSTORS = (
    (
        (b"version https://git-lfs",),
        "a Git LFS pointer",
        "fetch the real file with `git lfs install && git lfs pull`",
    ),
    (
        (b"<!doctype", b"<html", b"<head", b"<?xml"),
        "an HTML or XML web page",
        "download it again from a direct link to the raw file",
    ),
    ((b"\x1f\x8b\x08",), "a gzip archive", "unpack it first"),
    (
        (b"pk\x03\x04",),
        "a zip archive or a PyTorch checkpoint",
        "unpack an archive first; convert another framework's model to Caffe's format",
    ),
)


def missing_file(path: StrPath, kind: str) -> MissingFileError:
    """The error for a `kind` of file, such as "caffemodel", that is not at `path`."""
    name = os.fspath(path)
    start = "" if os.path.isabs(name) else os.getcwd()

    def fix() -> str:
        relative = start and f"a relative path starts from the working directory, {start}"
        remedies = filter(None, [_similar_file(os.path.join(start, name)), relative])
        return " Also, ".join(remedies) or "check the path"

    return MissingFileError(f"the {kind} {name!r} does not exist", fix=fix)


def _similar_file(path: str) -> str | None:
    """A remedy that names a file beside `path` with nearly its name."""
    folder, base = os.path.split(os.path.normpath(path))
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in itertools.islice(entries, _MOST_LISTED)]
    except (OSError, ValueError):
        return None
    if len(names) > _MOST_COMPARED:  # a data set, where only another case or ending is a clue
        stem = os.path.splitext(base)[0].casefold()
        names = [name for name in names if name.casefold().startswith(stem)][:_MOST_COMPARED]
    return did_you_mean(base, names)


def read_bytes(path: StrPath, kind: str, limit: int | None = None) -> bytes:
    return bytes(read_whole(path, kind, limit))


def read_whole(path: StrPath, kind: str, limit: int | None = None) -> memoryview:
    """The whole of a file that should be a `kind`: neither empty nor a failed download."""
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            content = _read_within(file, f"the {kind} {name!r}", limit)
    except Error:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError):  # ValueError: a NUL in the name
        raise missing_file(name, kind) from None
    except OSError as error:
        fix = "name a file inside it" if os.path.isdir(name) else "check the file's permissions"
        raise FileError(f"cannot read the {kind} {name!r}: {error.strerror}", fix=fix) from None
    reject_impostor(bytes(content[:512]), name, kind)
    return content


def _read_within(file: BufferedReader, what: str, limit: int | None) -> memoryview:
    fix = "check that it is the right file, and the order of the arguments"
    size, chunks = os.fstat(file.fileno()).st_size, []
    if size and (limit is None or size <= limit):
        require_memory(2 * size, what, fix)  # its bytes, and what they are decoded to
        import numpy as np

        block = np.empty(size, np.uint8).data  # in huge pages, which fill twice as fast
        return block[: file.readinto(block)]
    limit = limit or _MAX_STREAM_BYTES
    while size <= limit:  # a pipe or a device states no size, and may never end
        chunks.append(file.read(1 << 20))
        if not chunks[-1]:
            return memoryview(b"".join(chunks))
        size += len(chunks[-1])
        require_memory(2 * size, what, fix)
    raise LimitError(f"{what} is larger than the limit of {size_text(limit)}", fix=fix)


def reject_impostor(content: bytes, name: str, kind: str) -> None:
    """Raise if `content` starts like something that often arrives in place of a wanted file."""
    if not content:
        raise FormatError(f"the {kind} {name!r} is empty", fix="download or write it again")
    start = content[:512].removeprefix(codecs.BOM_UTF8).lstrip().lower()
    for signatures, description, fix in _IMPOSTORS:
        if start.startswith(signatures):
            raise FormatError(f"the {kind} {name!r} is really {description}", fix=fix)


def decode_text(content: bytes) -> str:
    """Text as editors and shells save it, with "\\n" line ends.

    It is UTF-8, UTF-16 or UTF-32. No code page is guessed: in an 8-bit file, bytes that are not
    UTF-8 become surrogate escapes, so that paths and layers' names keep their bytes, as in Caffe.
    """
    import json

    encoding = json.detect_encoding(content)
    text = content.decode(encoding, "surrogateescape" if "utf-8" in encoding else "replace")
    # Windows' `copy` ends what it joins with Ctrl-Z.
    return text.removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def is_text(content: bytes) -> bool:
    """Whether a file starts as a text may, and not as a binary message does."""
    start = decode_text(content[:_SAMPLED_BYTES])
    return not (_CONTROL_CHARACTER.search(start) or _NAMELESS_CAFFEMODEL.match(content))


def starts_with(path: StrPath, signature: bytes) -> bool:
    """Whether the file at `path` starts with `signature`.

    It is False for a file that cannot be read, and for a pipe, whose bytes a read would use up.
    """
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(len(signature)) == signature
    except OSError:
        return False


def read_lines(path: StrPath, kind: str) -> list[str]:
    """The lines of a text file, less the byte order marks that joining files leaves in it."""
    content = read_bytes(path, kind)
    text = decode_text(content)
    if "\0" in text or not is_text(content):
        raise FormatError(
            f"the {kind} {os.fspath(path)!r} is a binary file, or mixes encodings",
            fix="name a text file, saved as UTF-8",
        )
    return text.replace("\ufeff", "").split("\n")


def decode_name(raw: bytes) -> str:
    """A protobuf string field as text.

    Caffe allows any bytes there. All readers escape them alike, so that names match.
    """
    return raw.decode("utf-8", errors="backslashreplace")


def write_failure(path: StrPath, error: OSError) -> FileError:
    """The error for a failed write to `path`."""
    name = os.fspath(path)
    folder = os.path.dirname(os.path.abspath(name))
    if not os.path.isdir(folder):
        return MissingFileError(
            f"cannot write {name!r}: the folder {folder!r} does not exist",
            fix="create the folder, or choose another path",
        )
    if os.path.isdir(name):
        fix = "name a file, not a folder"
    else:
        fix = f"check that {folder!r} is writable and its disk is not full"
    return FileError(f"cannot write {name!r}: {error.strerror or error}", fix=fix)


def _sync_folder(folder: str) -> None:
    """Make a rename in `folder` outlast a power cut, where the system has the means to."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` once the block ends well and it is on the disk."""
    from dragonlite.base.temporary import temporary_name

    target = os.path.realpath(path)
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # A rename would destroy a pipe, or a device such as /dev/null.
            with open(path, "wb") as file:
                yield file
        else:
            with temporary_name(target) as temporary:
                with open(temporary, "x+b") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(temporary, target)
            _sync_folder(os.path.dirname(target))
    except Error:
        raise
    except OSError as error:
        raise write_failure(path, error) from None
