"""Changes to `cv2` itself, made when the program imports it."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dragonlite.dnn import constants, custom, models, opencv, reading


class _Finder:
    """An import hook that applies `changes` to `cv2` once the program imports it."""

    def __init__(self) -> None:
        self.changes: list[Callable[[Any], None]] = []
        #: OpenCV's package imports its extension under the name cv2 too.
        self.busy = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if name != "cv2" or self.busy:
            return None
        self.busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.busy = False
        if spec and spec.loader:
            spec.loader = _Loader(spec)
        return spec


class _Loader(importlib.abc.Loader):
    def __init__(self, spec: ModuleSpec):
        self._spec = spec
        self._inner: Any = spec.loader

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._inner.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._inner
        finder.busy = True
        try:
            self._inner.exec_module(module)
        finally:
            finder.busy = False
        for change in finder.changes:
            change(sys.modules["cv2"])


finder = _Finder()


def _on_import(change: Callable[[Any], None]) -> None:
    if change in finder.changes:
        return
    finder.changes.append(change)
    if opencv.loaded():
        change(opencv.loaded())
    elif finder not in sys.meta_path:
        sys.meta_path.insert(0, finder)


def _both(theirs: Callable[..., None], ours: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> None:
        theirs(*args, **kwargs)
        ours(*args, *kwargs.values())

    return call


def _share_registrations(cv2: Any) -> None:
    if hasattr(cv2, "dnn_registerLayer"):
        cv2.dnn_registerLayer = _both(cv2.dnn_registerLayer, custom.registerLayer)
        cv2.dnn_unregisterLayer = _both(cv2.dnn_unregisterLayer, custom.unregisterLayer)


def share_registrations() -> None:
    """Let our nets see `cv2.dnn_registerLayer`.

    Renaming `cv2.dnn` in a script misses that call, and HED would then run with the wrong Crop.
    """
    _on_import(_share_registrations)


def _restore_importer(cv2: Any) -> None:
    dnn = getattr(cv2, "dnn", None)
    if dnn is not None and not hasattr(dnn, "readNetFromCaffe"):
        opencv.originals["readNet"] = dnn.readNet
        dnn.readNet, dnn.readNetFromCaffe = reading.readNet, reading.readNetFromCaffe
        for ours in models.CLASSES:
            opencv.originals[ours.__name__] = getattr(dnn, ours.__name__, None)
            setattr(dnn, ours.__name__, ours)
            setattr(cv2, f"dnn_{ours.__name__}", ours)
        for name, value in constants.NAMES.items():
            vars(dnn).setdefault(name, value)


def restore_importer() -> None:
    """Give our Caffe importer, and the classes that take its nets, to an OpenCV that has none."""
    _on_import(_restore_importer)
