"""Kernels' times, shared out among the layers that they come from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from dragonlite.backends.cpu.run.timing import Timings
from dragonlite.errors import Origin
from dragonlite.report.chrome_trace import Span
from dragonlite.report.graphs import place_of
from dragonlite.report.plans import origins_of, work_of
from dragonlite.report.table import shape_text


@dataclass
class Share:
    """One layer's part of a profile. A kernel's time all goes to the layer of its main operator."""

    milliseconds: float = 0
    flops: int = 0
    #: Whether it has a product or a convolution, which outweighs what it does elsewhere.
    anchored: bool = False
    #: The other layers that have work in its kernels, and those in whose kernels it has work.
    guests: dict[str, None] = field(default_factory=dict)
    hosts: dict[str, None] = field(default_factory=dict)


class Profile:
    """The time and arithmetic of each layer in one pass, as the mean of the `passes` timed."""

    def __init__(self, programs: Sequence[Timings], passes: int):
        self.shares: dict[Origin | None, Share] = defaultdict(Share)
        self.spans: list[Span] = []
        for timings in (x for x in programs if x.seconds):
            for node in timings.nodes:
                self.shares[node.origin].flops += timings.sizes(node.flops)
            for group, seconds in timings.seconds.items():
                origins, milliseconds = origins_of(group), 1000 * seconds / passes
                main = origins[0] if origins else None
                self.shares[main].milliseconds += milliseconds
                self.shares[main].anchored |= group.anchor is not None
                for origin in origins[1:]:
                    self.shares[main].guests[place_of(origin)] = None
                    self.shares[origin].hosts[place_of(main)] = None
                shape = shape_text(timings.sizes.shape(group.shape))
                name = " + ".join(map(place_of, origins)) or work_of(group)
                self.spans.append(
                    Span(name, milliseconds, {"work": work_of(group), "shape": shape})
                )
