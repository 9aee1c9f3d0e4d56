"""Making `import caffe` give `dragonlite.caffe`, for scripts that cannot be changed."""

from __future__ import annotations

import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def install() -> None:
    """Make `caffe` and its submodules ours, in this process and in every Python that it starts."""
    install_for_this_process()
    inherited = os.environ.get("PYTHONPATH", "")
    entries = inherited.split(os.pathsep) if inherited else []
    others = [entry for entry in entries if entry != _STARTUP_FOLDER]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP_FOLDER, *others])


def install_for_this_process() -> None:
    """Make `caffe` ours in this process only, replacing one that is already imported."""
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
    sys.meta_path.insert(0, _finder)
    for name in [name for name in list(sys.modules) if _is_alias(name)]:
        if sys.modules[name] is not sys.modules.get(f"dragonlite.{name}"):
            del sys.modules[name]
    sys.modules["caffe"] = sys.modules["dragonlite.caffe"]


def _is_alias(name: str) -> bool:
    return name.partition(".")[0] == "caffe"


class _AliasFinder:
    """Gives `caffe.x` the module `dragonlite.caffe.x`, which would otherwise run twice."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if name == "caffe.layers":
            raise ModuleNotFoundError(
                "caffe.layers is not a module: write `from caffe import layers`", name=name
            )
        if _is_alias(name) and importlib.util.find_spec(f"dragonlite.{name}"):
            return ModuleSpec(name, _AliasLoader())
        return None


class _AliasLoader(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever is in sys.modules by now, so ours keeps its own name and spec.
        sys.modules[module.__name__] = importlib.import_module(f"dragonlite.{module.__name__}")


_finder = _AliasFinder()
