"""The window files of R-CNN: boxes in images, with their classes and overlaps."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from dragonlite.caffe.data.image_list import under
from dragonlite.errors import FormatError
from dragonlite.files import decode_text, read_bytes

_T = TypeVar("_T")

_SYNTAX = (
    "for each image write `# index`, its path, channels, height, width and number of windows,"
    " then `class overlap x1 y1 x2 y2` for each window"
)


class Window(NamedTuple):
    image: str
    label: int
    overlap: float
    #: x1, y1, x2 and y2, counted from 0, with both ends included.
    box: tuple[int, ...]
    line: int


class _Words:
    """Caffe reads the file word by word, wherever its lines break."""

    def __init__(self, path: str) -> None:
        lines = decode_text(read_bytes(path, "window file")).split("\n")
        self._path = path
        self._words = ((n, word) for n, line in enumerate(lines, start=1) for word in line.split())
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


def read_window_list(path: str, root: str) -> list[Window]:
    words = _Words(path)
    windows = []
    while words.upcoming is not None:
        words.take("'#'", ["#"].index)
        words.take("the image's index", int)
        image = under(root, words.take("the image's path", str))
        for size in ("channels", "height", "width"):
            words.take(f"the image's {size}", int)
        for _ in range(words.take("the number of windows", int)):
            label, overlap = words.take("a class", int), words.take("an overlap", float)
            box = tuple(words.take(f"a whole {name}", int) for name in ("x1", "y1", "x2", "y2"))
            windows.append(Window(image, label, overlap, box, words.line))
    return windows
