"""What a net learns from its use: which blobs are watched, and what backward passes need."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from dragonlite.core.storage import Storage
from dragonlite.runtime.operations import Operation

# For this many rounds after a backward pass, forward passes save their activations for another.
# Two serve a loop that runs forward twice for each backward pass, as Q-learning does.
_SAVING_ROUNDS = 2
_IS_LENT = operator.attrgetter("memory.lent")


class Habits:
    """Guesses from the last rounds what the next will need. A wrong guess only costs time.

    A round is a forward pass with all that follows it: its backward pass, and further forward
    passes that start at later layers.
    """

    def __init__(self, looks: set[Storage]):
        #: The storages whose `data` or `diff` was handed out in this round. Blobs add to it.
        self._looks = looks
        self._looked_before: set[Storage] | None = None
        self._lent: set[Storage] = set()
        self._start: int | None = None
        self._rounds_since_backward = _SAVING_ROUNDS
        self._cuts_wished_for: frozenset[Operation] = frozenset()
        #: What was looked at in both of the last two rounds, and so joins the fused plans.
        self.watched: frozenset[Storage] = frozenset()
        #: Whether forward passes should save what a backward pass reads.
        self.saves = False
        #: The layers before which a backward pass has twice needed a cut.
        self.cuts: frozenset[Operation] = frozenset()

    def before_forward(self, start: int) -> None:
        if self._start is None or start <= self._start:
            self._begin_round()
        self._start = start

    def _begin_round(self) -> None:
        looked = self._looks | self._lent  # holding on to an array counts as looking
        self._looks.clear()
        self._lent = set(filter(_IS_LENT, looked))
        self.watched = frozenset(looked.intersection(self._looked_before or ()))
        # Filling the inputs before the first pass is no look.
        self._looked_before = set() if self._looked_before is None else looked
        self.saves = self._rounds_since_backward < _SAVING_ROUNDS
        self._rounds_since_backward += 1
        if not self.saves:
            self.cuts = self._cuts_wished_for = frozenset()

    def after_pass(self) -> None:
        """Bring up to date the arrays that the user still holds."""
        for storage in self._lent:
            storage.for_reading()  # nothing would tell us when a kept array is read

    def note_reads(self, storages: Iterable[Storage]) -> None:
        """Count `storages` as looked at in this round."""
        self._looks.update(storages)

    def note_backward(self) -> None:
        self._rounds_since_backward = 0

    def wish_for_cuts(self, layers: Iterable[Operation]) -> None:
        """Note that cuts before `layers` would have spared a backward pass going layer by layer.

        A cut is made the second time that it is wished for.
        """
        wished = frozenset(layers)
        self.cuts |= wished & self._cuts_wished_for
        self._cuts_wished_for |= wished
