"""Layers that run in Python: the user's own, and Filter, whose tops' sizes depend on values."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Sequence

import numpy as np

from dragonlite.caffe.compat.alias import install_for_this_process
from dragonlite.caffe.compat.python2 import note_python2, python2_remedy
from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.python_layer import Layer
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.proposal import STAND_INS
from dragonlite.errors import ShapeError, did_you_mean


@layer("Python", bottoms=(0, None), tops=(0, None), kind="host", user_code=True)
def python(ctx: LayerContext) -> Layer:
    p = ctx.proto.python_param
    stand_in = STAND_INS.get((p.module, p.layer))
    switch = os.environ.get("DRAGONLITE_PYTHON_LAYERS") or "1"
    if switch != "1":  # so that "off" or "false" cannot leave them on
        if stand_in:
            return stand_in(ctx)
        message = f"it would run module {p.module!r}, and DRAGONLITE_PYTHON_LAYERS is {switch}"
        raise ctx.error(message, "type", "unset that variable, if you trust this net")
    if not all(part for part in p.module.split(".")) or not p.layer:
        raise ctx.error("it names no class", "python_param", "set module and layer in python_param")
    install_for_this_process()
    if stand_in and not _importable(ctx, p.module):
        return stand_in(ctx)
    try:
        module = importlib.import_module(p.module)
    except ModuleNotFoundError as error:
        ours = f"{p.module}.".startswith(f"{error.name}.")
        fix = f"add the folder that holds {error.name} to PYTHONPATH" if ours else None
        fix = fix or python2_remedy(error)
        message = f"module {p.module!r} cannot be imported: {error}"
        raise ctx.error(message, "python_param.module", fix or f"install {error.name}") from error
    except Exception as error:
        note_python2(error)
        raise
    definition = getattr(module, p.layer, None)
    if not (isinstance(definition, type) and issubclass(definition, Layer)):
        message = f"module {p.module!r} has no subclass of caffe.Layer named {p.layer!r}"
        fix = did_you_mean(p.layer, dir(module)) if definition is None else None
        raise ctx.error(message, "python_param.layer", fix or "derive the class from caffe.Layer")
    instance = definition(ctx.proto)
    instance.param_str = instance.param_str_ = p.param_str
    instance.phase = ctx.phase
    return instance


def _importable(ctx: LayerContext, module: str) -> bool:
    try:
        importlib.import_module(module)
    except (ImportError, SyntaxError) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if not f"{module}.".startswith(f"{missing}."):  # it is there, and may have other settings
            problem = f"module {module!r} cannot be imported ({error})"
            message = f"{ctx.origin('type')}: {problem}; the built-in layer runs in its place"
            warnings.warn(message, stacklevel=2)
        return False
    return True


class Filter(Layer):
    """Passes on the samples whose entry in the last bottom is not zero."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self._ready = False

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        *sources, selector = bottom
        count = selector.count
        if any(blob.shape[:1] != (count,) for blob in bottom):
            raise ShapeError(
                f"its bottoms have shapes {[blob.shape for blob in bottom]}",
                fix="make the last bottom one number for each sample of the others",
            )
        # While the net is being built, later layers are sized for every sample.
        chosen = selector.data_storage.read() if self._ready else np.ones(count)
        self._chosen, self._ready = np.flatnonzero(chosen), True
        for source, target in zip(sources, top, strict=True):
            target.reshape(len(self._chosen), *source.shape[1:])

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        for source, target in zip(bottom, top, strict=False):
            target.data_storage.write(source.data_storage.read()[self._chosen])

    def backward(
        self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]
    ) -> None:
        for target, wanted, source in zip(top, propagate_down, bottom, strict=False):
            if wanted:
                slope = np.zeros(source.shape, np.float32)
                slope[self._chosen] = target.diff_storage.read()
                source.diff_storage.write(slope)


@layer("Filter", bottoms=(2, None), tops=(1, None), kind="host")
def filter_samples(ctx: LayerContext) -> Layer:
    if len(ctx.proto.top) != len(ctx.proto.bottom) - 1:
        raise ctx.error("it needs a top for each bottom but the last", "top", "add or remove tops")
    if set(ctx.proto.top) & set(ctx.proto.bottom):
        raise ctx.error("it cannot work in place", "top", "give its tops names of their own")
    return Filter()
