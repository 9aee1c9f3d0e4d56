"""Which input sizes get kernels of their own.

Any kernel is right at any size, but is chosen for one. The rules count calls and never read a
clock, so the same calls still give the same bits.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

Shapes = tuple[tuple[int, ...], ...]

# Sizes are far apart from this many doublings on, counted over all the axes of one input.
_FAR = 2
# Far sizes are compiled for after so many calls with the same shapes, or with similar ones.
_SAME_CALLS, _SIMILAR_CALLS = 3, 200
_MOST_CLASSES, _MOST_COUNTS = 8, 4096


def distance(shapes: Shapes, others: Sequence[tuple[int, ...]]) -> float:
    """How many doublings apart two sets of shapes are. Empty inputs cost nothing, so count 0."""
    pairs = (zip(a, b, strict=False) for a, b in zip(shapes, others, strict=False) if all(a + b))
    return max((sum(abs(math.log2(m / n)) for m, n in pair) for pair in pairs), default=0)


def is_far(shapes: Shapes, others: Sequence[tuple[int, ...]]) -> bool:
    return distance(shapes, others) >= _FAR


class SizeClasses:
    """The *typical* input shapes of each set of kernels that one graph has, from the `first` on."""

    def __init__(self, first: Shapes):
        self._typical = [first]
        self._calls = Counter[object]()

    def nearest(self, shapes: Shapes) -> Shapes:
        return min(self._typical, key=lambda typical: distance(shapes, typical))

    def has_class(self, shapes: Shapes) -> bool:
        """Whether these shapes will get no new class: one is near, or the limit is reached."""
        return len(self._typical) == _MOST_CLASSES or not is_far(shapes, self.nearest(shapes))

    def note_call(self, shapes: Shapes) -> None:
        """Count a call that is far from every class, and give its shapes one if they recur."""
        if len(self._calls) > _MOST_COUNTS:
            self._calls.clear()
        similar = tuple([math.prod(shape).bit_length() // _FAR for shape in shapes])
        self._calls.update([shapes, similar])
        if self._calls[shapes] >= _SAME_CALLS or self._calls[similar] >= _SIMILAR_CALLS:
            self._typical.append(shapes)
            del self._calls[similar]
