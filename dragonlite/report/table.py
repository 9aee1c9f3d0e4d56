"""Tables as plain text. No cell is ever cut or wrapped, so a name can be searched for."""

from __future__ import annotations

from collections.abc import Sequence

from rich.cells import cell_len

from dragonlite.errors import printable


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """A heading that starts with ">" aligns its column right. Empty columns are left out."""
    columns = []
    for index, heading in enumerate(headings):
        cells = [printable(row[index]).replace("\t", " ") for row in rows]
        if any(cells):
            cells.insert(0, heading.removeprefix(">"))
            width = max(map(cell_len, cells))
            cells.insert(1, "-" * width)
            padded = ((" " * (width - cell_len(cell)), cell) for cell in cells)
            columns.append([a + b if heading[0] == ">" else b + a for a, b in padded])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def scaled(number: float, unit: str = "") -> str:
    """Three digits and a decimal prefix, as in "1.59 G"."""
    prefixes = ["", "k", "M", "G", "T", "P"]
    while number >= 999.5 and len(prefixes) > 1:
        number /= 1000
        del prefixes[0]
    return f"{number:.3g} {prefixes[0]}{unit}".rstrip()


def shape_text(shape: Sequence[object] | None) -> str:
    if shape is None:
        return "?"
    return "x".join(str(n) if isinstance(n, int) else "?" for n in shape) or "scalar"
