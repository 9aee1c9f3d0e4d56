"""The window files of R-CNN: boxes in images, with their classes and overlaps."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from dragonlite.base.files import read_lines
from dragonlite.caffe.data.image_list import under
from dragonlite.errors import FormatError

_T = TypeVar("_T")

_SYNTAX = (
    "for each image write `# index`, its path, channels, height, width and number of windows,"
    " then `class overlap x1 y1 x2 y2` for each window"
)


class ListedWindow(NamedTuple):
    image: str
    label: int
    overlap: float
    #: x1, y1, x2 and y2, counted from 0, with both ends included.
    box: tuple[int, ...]
    line: int


class _Words:
    """The words of a window file, which Caffe reads one by one, wherever its lines break."""

    def __init__(self, path: str, root: str) -> None:
        lines = enumerate(read_lines(path, "window file"), start=1)
        self._path = path
        self._words = ((n, word) for n, line in lines for word in _words_on(line, root))
        self.line = 1
        self.upcoming = next(self._words, None)

    def take(self, what: str, convert: Callable[[str], _T]) -> _T:
        found = "the end of the file"
        if self.upcoming is not None:
            self.line, word = self.upcoming
            self.upcoming = next(self._words, None)
            try:
                return convert(word)
            except ValueError:
                found = repr(word[:80])
        raise FormatError(f"{self._path}:{self.line}: expected {what}, found {found}", fix=_SYNTAX)


def _words_on(line: str, root: str) -> list[str]:
    """A line's words. A whole line that names a file is one word, even with spaces in it."""
    words, whole = line.split(), line.strip()
    is_path = len(words) > 1 and not words[-1].isdecimal() and os.path.isfile(under(root, whole))
    return [whole] if is_path else words


def _int32(word: str) -> int:
    if not -(2**31) <= (number := int(word)) < 2**31:
        raise ValueError(word)
    return number


def read_window_list(path: str, root: str) -> list[ListedWindow]:
    words = _Words(path, root)
    windows = []
    while words.upcoming is not None:
        words.take("'#'", ["#"].index)
        words.take("the image's index", int)
        image = under(root, words.take("the image's path", str))
        for size in ("channels", "height", "width"):
            words.take(f"the image's {size}", int)
        for _ in range(words.take("the number of windows", int)):
            label, overlap = words.take("a class", _int32), words.take("an overlap", float)
            box = tuple(words.take(f"a whole {name}", _int32) for name in ("x1", "y1", "x2", "y2"))
            windows.append(ListedWindow(image, label, overlap, box, words.line))
    return windows
