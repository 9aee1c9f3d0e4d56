"""How each of our operators is written in ONNX, beside how ONNX's are read.

Importing a module registers its rules.
"""

from dragonlite.onnx.rules import (
    arrays,
    convolution,
    elementwise,
    fourier,
    indexing,
    loops,
    norms,
    pooling,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    regions,
    resizing,
    sequences,
)

__all__ = [
    "arrays",
    "convolution",
    "elementwise",
    "fourier",
    "indexing",
    "loops",
    "norms",
    "pooling",
    "products",
    "quantization",
    "random",
    "recurrent",
    "reductions",
    "regions",
    "resizing",
    "sequences",
]
