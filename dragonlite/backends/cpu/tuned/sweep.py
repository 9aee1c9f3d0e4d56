"""How the product in a direct convolution is cut into tasks.

A task takes a *band* of pixels through a *sheet* of filter panels. The sheet stays in the
second-level cache, and each tile of pixels in the first while the sheet's panels pass.
"""

from __future__ import annotations

from dataclasses import dataclass

from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tuned.tile import Tile
from dragonlite.core.sizes import Dim, ceil_div, clamp, example, larger, round_up

# Multiply-adds that make a task worth its set-up.
_TASK_WORK = 1 << 20
# Floats in a sheet: with the next one on its way, half of a small second-level cache.
_SHEET = 1 << 15
#: The most tiles in a band.
MOST_TILES = 32
# With fewer tiles than this, a thread would wait for the filters if it read them all.
_TILES_FOR_EACH_THREAD = 8


@dataclass(frozen=True)
class Sweep:
    #: Tiles in a band, and panels in a sheet.
    tiles: Dim
    panels: int
    #: Whether the filters outweigh the images, and so are fetched a sheet ahead.
    heavy: bool
    #: Whether a thread keeps to its bands, as in the layers around it, or else to its sheets.
    by_band: bool

    @classmethod
    def choose(
        cls, machine: Machine, tile: Tile, pixels: Dim, filters: tuple[int, int, int], heavy: bool
    ) -> Sweep:
        """The sweep for `filters` of (groups, outputs in each, products for each output)."""
        groups, outputs, depth = filters
        panels, panel = example(tile.panels(outputs)), max(depth, 1) * tile.width
        widest = min(_SHEET // panel, panels // machine.tasks if heavy else panels)
        abreast = max((n for n in range(1, widest + 1) if not panels % n), default=1)

        tiles = ceil_div(pixels, tile.rows)
        worthwhile = MOST_TILES if heavy else _TASK_WORK // (abreast * panel * tile.rows)
        tallest = clamp(worthwhile, 4, MOST_TILES)
        enough = ceil_div(2 * machine.tasks, max(groups * panels // abreast, 1))
        bands = larger(ceil_div(tiles, tallest), enough)
        by_band = not heavy or example(tiles) >= _TILES_FOR_EACH_THREAD * machine.threads
        if by_band:
            bands = round_up(bands, machine.threads)
        return cls(clamp(ceil_div(tiles, bands), 1, tallest), abreast, heavy, by_band)
