"""Export to ONNX."""

from dragonlite.errors import ExportError
from dragonlite.onnx.exporting import export

__all__ = ["ExportError", "export"]
