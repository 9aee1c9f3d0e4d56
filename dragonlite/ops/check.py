"""The former home of `dragonlite.graph.checks`."""

from dragonlite.graph.checks import NO_FAULT, CheckedIndices, with_requirements

__all__ = ["NO_FAULT", "CheckedIndices", "with_requirements"]
