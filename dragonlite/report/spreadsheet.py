"""The numbers in a CSV file, as programs, spreadsheets and people in any country save it."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from dragonlite.errors import FormatError, Origin, caution

_DELIMITERS = ",;\t| "
# By the decimal mark. Digits may be grouped by the other mark, a space or an apostrophe.
_NUMERALS = {
    mark: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{other} '\u2019]\d{{2,3}})*[{other} '\u2019]\d{{3}}|\d+)"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+|nan|inf(?:inity)?)(?:e[-+]?\d+)?",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}
_NO_VALUE = ("", "-", "na", "n/a", "#n/a", "none", "null")
# Enough to tell the delimiter and find the header.
_SAMPLED_CHARACTERS = 1 << 14


class Row(NamedTuple):
    line: int
    cells: list[str]


class Sheet(NamedTuple):
    names: list[str]
    #: The rows below the header that have a number.
    rows: list[Row]
    #: For each name, its numbers by their index in `rows`.
    columns: list[dict[int, float]]


def read_sheet(text: str, path: str, is_counter: Callable[[str], bool]) -> Sheet:
    """The table in `text`. `is_counter` knows the names of columns that count, such as steps."""

    def fit(delimiter: str) -> tuple[int, int]:
        names, rows = _table(_rows(text[:_SAMPLED_CHARACTERS], delimiter), is_counter)
        counts = [(len(x) <= len(names), sum(map(_is_number, x[: len(names)]))) for _, x in rows]
        return sum(count for fits, count in counts if fits), sum(count for _, count in counts)

    delimiter = max(_DELIMITERS, key=fit)
    names, rows = _table(_rows(text, delimiter), is_counter)
    if delimiter == " " and not any(map(is_counter, names)):  # any text has spaces and numbers
        return Sheet([], [], [])
    if long := next((row for row in rows if len(row.cells) > len(names)), None):
        caution(f"{path}:{long.line}: it has more cells than the header")
    cells = [[x[i] if i < len(x) else "" for _, x in rows] for i in range(len(names))]
    own_marks = list(map(_decimal_mark, cells))
    columns = []
    for name, column, mark in zip(names, cells, own_marks, strict=True):
        mark = mark or next(filter(None, own_marks), "")
        if not mark and delimiter != "," and not is_counter(name):
            _require_no_comma(column, rows, path)
        numbers = {i: x for i, cell in enumerate(column) if (x := _number(cell, mark)) is not None}
        odd = (i for i, x in enumerate(column) if i not in numbers and x.lower() not in _NO_VALUE)
        if numbers and (first := next(odd, None)) is not None:
            problem = f"{column[first][:80]!r} in column {name!r} is not a number, and is left out"
            caution(f"{path}:{rows[first].line}: {problem}")
        columns.append(numbers)
    return Sheet(names, rows, columns)


def _rows(text: str, delimiter: str) -> list[Row]:
    """The rows that have anything, less the empty cells at their ends."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            cells = [" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(Row(reader.line_num, cells))
    except csv.Error:
        return []
    return rows


def _table(rows: list[Row], is_counter: Callable[[str], bool]) -> tuple[list[str], list[Row]]:
    """The header's names and the rows of numbers, without the titles and notes around them."""
    numeric = [any(map(_is_number, cells)) and not cells[0].startswith("#") for _, cells in rows]

    def likeness(index: int) -> tuple[bool, int, bool]:
        names = list(filter(None, rows[index].cells))
        return len(names) > 1 and any(map(is_counter, names)), len(names), numeric[index + 1]

    last = max((index for index, is_numeric in enumerate(numeric) if is_numeric), default=0)
    texts = [index for index in range(last) if not any(map(_is_number, rows[index].cells))]
    if not texts:
        return [], []
    header = max(texts, key=likeness)
    return rows[header].cells, [rows[i] for i in range(header, len(rows)) if numeric[i]]


def _number(cell: str, mark: str) -> float | None:
    """The value of a cell whose decimal mark is `mark`, or a point if that is empty."""
    text, mark = cell.replace("\u2212", "-").removesuffix("%").rstrip(), mark or "."
    if _NUMERALS[mark].fullmatch(text):
        digits = re.sub(rf"[^-+\w{mark}]", "", text).replace(mark, ".")
        with suppress(ValueError):
            return float(digits) / (100 if cell.endswith("%") else 1)
    return None


def _is_number(cell: str) -> bool:
    return any(_number(cell, mark) is not None for mark in _NUMERALS)


def _decimal_mark(column: Sequence[str]) -> str:
    """The mark that most of a column's cells need, or "" if all can be read with either."""
    point, comma = (sum(_number(x, mark) is not None for x in column) for mark in ".,")
    return "" if point == comma else "." if point > comma else ","


def _require_no_comma(column: Sequence[str], rows: Sequence[Row], path: str) -> None:
    for cell, row in zip(column, rows, strict=True):
        if "," in cell and _is_number(cell):
            raise FormatError(
                f"the comma in {cell!r} may mark decimals or thousands",
                origin=Origin(path, row.line),
                fix="save the numbers with a decimal point, and no mark between thousands",
            )
