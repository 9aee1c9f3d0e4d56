"""How each of our operators is written in ONNX. Importing a module registers its rules."""

from dragonlite.onnx.rules import arrays, elementwise, host, loops, windows

__all__ = ["arrays", "elementwise", "host", "loops", "windows"]
