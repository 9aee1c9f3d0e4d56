"""How the programs that a back end compiles are to be called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dragonlite.core.sizes import Dim


class Ports(NamedTuple):
    """What a program reads and writes besides the inputs and outputs of its part of a task.

    A task compiles to any number of preparations, and then one program for each part.

    | Program | `takes` from | `keeps` |
    | a preparation | the task's constants | prepared weights |
    | the first part | the constants, then all prepared weights | what it saves for the second |
    | the second part | the first's inputs, its outputs, then what it saved | nothing |
    """

    takes: Sequence[int] = ()
    #: The size in bytes of each further output.
    keeps: Sequence[Dim] = ()
    #: Only for a preparation. Equal recipes keep the same bytes, given the same constants.
    recipe: str = ""
