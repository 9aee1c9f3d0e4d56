"""Checks of an operator's plain arguments."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence

from dragonlite.errors import ArgumentError, DTypeError
from dragonlite.graph.checks import plain
from dragonlite.graph.scopes import current_origin


def whole_number(value: int, name: str, least: int) -> int:
    if not isinstance(value := plain(value), numbers.Integral):
        raise DTypeError(f"{name} must be a whole number, not {value!r}", origin=current_origin())
    if value < least:
        fix = f"make it at least {least}"
        raise ArgumentError(f"{name} is {value}", origin=current_origin(), fix=fix)
    return int(value)


def number(value: float, name: str, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a float, which must lie between the limits or equal one."""
    if not isinstance(plain(value), numbers.Real):
        raise DTypeError(f"{name} must be a number, not {value!r}", origin=current_origin())
    if not low <= value <= high:
        fix = f"make it at least {low}" + f" and at most {high}" * (high < math.inf)
        raise ArgumentError(f"{name} is {value}", origin=current_origin(), fix=fix)
    return float(value)


def one_of(value: str, name: str, choices: Sequence[str]) -> str:
    if value not in choices:
        fix = f"use one of {', '.join(map(repr, choices))}"
        raise ArgumentError(f"unknown {name} {value!r}", origin=current_origin(), fix=fix)
    return value
