"""What the attention kernels of both processors are given."""

from __future__ import annotations

from typing import NamedTuple

from dragonlite.kernels.operand import Operand


class AttentionInputs(NamedTuple):
    """The `Operands` of an attention, as a kernel sees them."""

    q: Operand
    k: Operand
    v: Operand
    scale: Operand
    bias: Operand
    keep: Operand
    stream: Operand
