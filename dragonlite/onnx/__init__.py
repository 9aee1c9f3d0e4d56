"""Export to ONNX."""

from dragonlite.onnx.exporting import export
from dragonlite.onnx.writer import ExportError

__all__ = ["ExportError", "export"]
