"""Kernels that compute any one element of an operator from its inputs in memory.

Importing a module registers its kernels.
"""

from dragonlite.kernels.sources import array, pooling, products, words
from dragonlite.kernels.sources.registry import source, source_for

__all__ = ["array", "pooling", "products", "source", "source_for", "words"]
