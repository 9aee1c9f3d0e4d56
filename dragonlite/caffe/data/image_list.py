"""Text files with an image's path and its label on each line."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from dragonlite.base.files import read_lines
from dragonlite.errors import FormatError

# The label follows the last space or tab, so a path may have spaces. "3.0" is 3, as NumPy saves it.
_LABEL = r"[+-]?[0-9]+(?:\.0*)?|[+-]?[0-9](?:\.[0-9]+)?[eE]\+?[0-9]{1,2}"
_LABELLED = re.compile(rf'(.*\S)\s+"?({_LABEL})"?')
_SEVERAL_LABELS = re.compile(r".+\s[+-]?[0-9.]+")
_FIELD = re.compile(r'"[^"]*"|\S+')


class ListedImage(NamedTuple):
    #: As it stands in the list.
    name: str
    path: str
    label: int
    #: "train.txt:12"
    location: str


def read_image_list(path: str, root: str) -> list[ListedImage]:
    """The entries of an image list. With no labels at all, each is 0. No image is opened."""
    lines = [
        (f"{path}:{number}", line)
        for number, line in enumerate(map(str.strip, read_lines(path, "image list")), start=1)
        if line and not (line.startswith("#") and not _is_image_line(line, root))
    ]
    if not lines:
        raise FormatError(f"{path!r} lists no images", fix="write `path label` on each line")
    labelled = any(_LABELLED.fullmatch(line) for _, line in lines)
    return [_entry(location, line, root, labelled) for location, line in lines]


def read_fields(
    path: str, kind: str, form: str, *parsers: Callable[[str], Any]
) -> list[tuple[str, list[Any]]]:
    """The location and the parsed fields of each line of a list.

    `form` shows the fields in errors, as in "name height width". There is a parser for each field.
    A field with spaces goes in quotes.
    """
    rows = []
    for number, line in enumerate(map(str.strip, read_lines(path, kind)), start=1):
        if not line or line.startswith("#"):
            continue
        words = [word.strip('"') for word in _FIELD.findall(line)]
        try:
            rows.append((f"{path}:{number}", [f(x) for f, x in zip(parsers, words, strict=True)]))
        except ValueError:
            fix = f"write `{form}` on each line, with quotes round a path that has spaces"
            raise FormatError(f"{path}:{number}: {line[:200]!r} cannot be read", fix=fix) from None
    if not rows:
        raise FormatError(f"the {kind} {path!r} is empty", fix=f"write `{form}` on each line")
    return rows


def whole_number(text: str) -> int:
    """Parse an int32, which may be written as "3.0", the way NumPy saves it."""
    if not (value := float(text)).is_integer() or abs(value) >= 2**31:
        raise ValueError(text)
    return int(value)


def under(root: str, name: str) -> str:
    """The path of `name` under `root`.

    Caffe joins the two as text. A folder that lacks its last slash is taken as a folder too.
    """
    if root and os.path.isdir(root) and not root.endswith(("/", os.sep)):
        joined = f"{root}/{name}"
        return joined if os.path.exists(joined) or not os.path.exists(root + name) else root + name
    return root + name


def _is_image_line(line: str, root: str) -> bool:
    match = _LABELLED.fullmatch(line)
    return os.path.isfile(under(root, match[1] if match else line))


def _entry(location: str, line: str, root: str, labelled: bool) -> ListedImage:
    match = _LABELLED.fullmatch(line)
    name, label = (match[1], float(match[2])) if match else (line, 0.0)
    if len(name) > 2 and name[0] == name[-1] == '"':
        name = name[1:-1]
    path = under(root, name)
    if match:
        valid = label.is_integer() and -(2**31) <= label < 2**31
        valid &= not _SEVERAL_LABELS.fullmatch(name) or os.path.isfile(path)
    else:
        valid = not labelled and (not re.search(r"[\s,;|]", name) or os.path.isfile(path))
    if not valid:
        raise FormatError(
            f"{location}: {line[:200]!r} is not an image's path and its label",
            fix="write the path, a space and one whole number, with no header line;"
            " keep other targets in HDF5 files",
        )
    return ListedImage(name, path, int(label), location)
