"""Packages that come with one of pip's extras."""

from __future__ import annotations

import importlib
from typing import Any

from dragonlite.errors import Error


class MissingPackageError(Error, ImportError):
    """An optional package is not installed."""


def import_extra(module: str, purpose: str, extra: str) -> Any:
    """Import `module`, or raise an error that names the extra to install for `purpose`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f"{purpose} needs {module.partition('.')[0]}: {error}"
        fix = f'run pip install ".[{extra}]" in the DragonLite checkout'
        raise MissingPackageError(message, fix=fix) from None
