"""Numbers to follow while training, and a log of them."""

from __future__ import annotations

import csv
import io
import math
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.base.files import StrPath, decode_text, read_bytes, write_failure
from dragonlite.core.arrays import as_array
from dragonlite.errors import ArgumentError, FileError, FormatError, UnknownNameError
from dragonlite.ops.settings import number


def norm(x: ArrayLike, n: float = 2) -> float:
    """The n-norm of all the elements, divided by their count. It is 0 if there are none."""
    if number(n, "n") <= 0:
        raise ArgumentError(f"n is {n}", fix="make it positive; math.inf takes the largest element")
    sizes = np.abs(as_array(x, np.dtype(np.float64), "x"))
    largest = float(sizes.max(initial=0))
    if n == math.inf or not 0 < largest < math.inf:
        return largest / max(sizes.size, 1)
    # With the largest taken out, the powers cannot overflow.
    return largest / sizes.size * float(np.sum((sizes / largest) ** n) ** (1 / n))


class CMA:
    """A cumulative moving average: `cma` is the mean of the `t` values so far."""

    def __init__(self) -> None:
        self.cma = 0.0
        self.t = 0.0

    def update(self, x: float) -> None:
        self.cma = (float(x) + self.t * self.cma) / (self.t + 1)
        self.t += 1


def _inert(cell: object) -> str:
    """`cell` as text, quoted if a spreadsheet would run it as a formula. Numbers are unchanged."""
    text = str(cell)
    if text.startswith(("=", "+", "-", "@", "\t", "\r")):
        try:
            float(text.removesuffix("%"))
        except ValueError:
            return f"'{text}"
    return text


class MetricLogger:
    """A CSV file, with a column for each name and a format such as "%.4f" for it.

    It starts afresh; or, with `append`, goes on after the rows that the file has.
    """

    def __init__(
        self,
        attr_names: Sequence[str],
        parse_formats: Sequence[str],
        save_path: StrPath,
        append: bool = False,
    ):
        if isinstance(attr_names, str) or not len(set(attr_names)) == len(attr_names) > 0:
            fix = "give a list of names, each once"
            raise ArgumentError(f"the columns are {attr_names!r}", fix=fix)
        if isinstance(parse_formats, str) or len(parse_formats) != len(attr_names):
            message = f"there are {len(attr_names)} names, but the formats are {parse_formats!r}"
            raise ArgumentError(message, fix="give a list with one format for each name")
        self._formats, self._path = dict(zip(attr_names, parse_formats, strict=True)), save_path
        try:
            self._file = open(  # noqa: SIM115
                save_path, "a+" if append else "w", -1, "utf-8", "backslashreplace", newline=""
            )
        except OSError as error:
            raise write_failure(save_path, error) from None
        if not (append and self._file.tell()):
            self._write(attr_names)
            return
        text = decode_text(read_bytes(save_path, "log"))
        if (columns := next(csv.reader(io.StringIO(text)))) != list(map(_inert, attr_names)):
            self.close()
            message = f"{os.fspath(save_path)!r} has the columns {columns}, not {list(attr_names)}"
            raise FormatError(message, fix="give the same names, or another file")
        if not text.endswith("\n"):  # its writer was killed in the middle of a row
            self._file.write("\r\n")

    def log(self, /, **values: Any) -> None:
        """Write a row. Values with no column are ignored."""
        row = []
        for name, form in self._formats.items():
            if name not in values:
                fix = f"give all of {', '.join(self._formats)}"
                raise UnknownNameError(f"log got no value for {name!r}", fix=fix)
            try:
                row.append(form % (values[name],))
            except (TypeError, ValueError, OverflowError) as error:
                message = f"{name} = {values[name]!r} cannot be written as {form!r}: {error}"
                raise ArgumentError(message, fix="use %s for any value") from None
        self._write(row)

    def _write(self, row: Sequence[str]) -> None:
        if self._file.closed:
            raise FileError("the MetricLogger is closed", fix="log inside its `with` block")
        try:
            csv.writer(self._file).writerow(map(_inert, row))
            self._file.flush()
        except OSError as error:
            raise write_failure(self._path, error) from None

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
