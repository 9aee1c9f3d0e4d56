"""The Python layer, which runs a subclass of `caffe.Layer` from the user's own module."""

from __future__ import annotations

import copy
import importlib
import os

from dragonlite.base.lazy import resolved
from dragonlite.caffe.compat.alias import install_for_this_process
from dragonlite.caffe.compat.python2 import note_python2, python2_remedy
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.python_layer import Layer
from dragonlite.caffe.engine.registry import LayerType, layer
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.errors import caution, did_you_mean

# Python layers that we have built in, by module and class.
_STAND_INS = {
    ("rpn.proposal_layer", "ProposalLayer"): "dragonlite.caffe.forks.rcnn.proposal:PYTHON_PROPOSAL"
}


def _switch() -> str:
    """The value of DRAGONLITE_PYTHON_LAYERS.

    Python layers run only if it is "1", so that "off" or "false" cannot leave them on.
    """
    return os.environ.get("DRAGONLITE_PYTHON_LAYERS") or "1"


def _stand_in(spec: LayerSpec) -> LayerType | None:
    """The built-in type for a well-known Python layer whose module cannot or may not run."""
    p = spec.proto.python_param
    found = _STAND_INS.get((p.module, p.layer))
    if found is None or (_switch() == "1" and _importable(spec, p.module)):
        return None
    kind: LayerType = resolved(found)
    return kind


@layer("Python", (0, None), (0, None), kind="host", user_code=True, stand_in=_stand_in)
def python(ctx: LayerContext) -> Layer:
    p = ctx.proto.python_param
    if (switch := _switch()) != "1":
        message = f"it would run module {p.module!r}, and DRAGONLITE_PYTHON_LAYERS is {switch}"
        raise ctx.error(message, "type", "unset that variable, if you trust this net")
    if not all(part for part in p.module.split(".")) or not p.layer:
        raise ctx.error("it names no class", "python_param", "set module and layer in python_param")
    install_for_this_process()
    try:
        module = importlib.import_module(p.module)
    except ModuleNotFoundError as error:
        add_folder = f"add the folder that holds {error.name} to PYTHONPATH"
        fix = add_folder if _is_absent(p.module, error) else python2_remedy(error)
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
    instance = definition(copy.copy(ctx.proto))  # other nets share the message
    instance.param_str = instance.param_str_ = p.param_str
    instance.phase = ctx.phase
    return instance


def _is_absent(module: str, error: Exception) -> bool:
    """Whether `error` says that `module` itself is missing, and not something that it imports."""
    return isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")


def _importable(spec: LayerSpec, module: str) -> bool:
    """Whether `module` can be imported. It warns if the module is there, but broken."""
    install_for_this_process()
    try:
        importlib.import_module(module)
    except (ImportError, SyntaxError) as error:
        if not _is_absent(module, error):  # its settings may differ from the built-in layer's
            problem = f"module {module!r} cannot be imported ({error})"
            where = spec.error(problem, "type").origin
            caution(f"{where}: {problem}; the built-in layer runs in its place")
        return False
    return True
