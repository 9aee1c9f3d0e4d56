"""Tables as plain text. No cell is ever cut or wrapped, so a name can be searched for."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite.errors import printable

_UNLIMITED = 1 << 30


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines. A heading that starts with ">" aligns right. Empty columns are left out."""
    from rich.console import Console
    from rich.rule import Rule
    from rich.table import Table

    filled = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    grid = Table.grid(padding=(0, 2))
    for index in filled:
        grid.add_column(justify="right" if headings[index].startswith(">") else "left")
    grid.add_row(*(headings[index].removeprefix(">") for index in filled))
    grid.add_row(*[Rule(characters="-")] * len(filled))
    for row in rows:
        grid.add_row(*(printable(row[index]).replace("\t", " ") for index in filled))
    # Given only a width, rich would still take a dumb terminal's.
    console = Console(
        width=_UNLIMITED, height=_UNLIMITED, markup=False, emoji=False, highlight=False
    )
    lines = console.render_lines(grid, pad=False) if filled else []
    return ["".join(part.text for part in line).rstrip() for line in lines]


def scaled(number: float, unit: str = "") -> str:
    """`number` with three digits and a decimal prefix, as in "1.59 G"."""
    prefixes = ["", "k", "M", "G", "T", "P"]
    while number >= 999.5 and len(prefixes) > 1:
        number /= 1000
        del prefixes[0]
    return f"{number:.3g} {prefixes[0]}{unit}".rstrip()


def shape_text(shape: Sequence[object] | None, times: str = "x") -> str:
    """A shape as in "64x3x?x?", with "?" for what is not known."""
    if shape is None:
        return "?"
    return times.join(str(n) if isinstance(n, int) else "?" for n in shape) or "scalar"
