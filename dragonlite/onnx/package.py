"""The `onnx` package, which is optional and so is imported on first use."""

from __future__ import annotations

import importlib
from typing import Any

from dragonlite.errors import ExportError


def onnx_package() -> Any:
    try:
        return importlib.import_module("onnx")
    except ImportError:
        fix = 'run pip install ".[onnx]" in the DragonLite checkout'
        raise ExportError("ONNX files need the onnx package", fix=fix) from None
