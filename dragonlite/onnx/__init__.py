"""ONNX, in and out."""

from dragonlite.errors import ExportError, UnsupportedError
from dragonlite.onnx import backend
from dragonlite.onnx.exporting import export
from dragonlite.onnx.importing import ImportedModel, load

__all__ = ["ExportError", "ImportedModel", "UnsupportedError", "backend", "export", "load"]
