"""`export`, which writes a net, a function or a model as an ONNX file."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dragonlite.base.files import StrPath, atomic_write
from dragonlite.caffe import Net
from dragonlite.core.sizes import Dim, Size
from dragonlite.deploy import sources
from dragonlite.errors import ArgumentError, DTypeError, ExportError
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.nn.model import Model
from dragonlite.onnx import rules  # noqa: F401
from dragonlite.onnx.graph import OnnxNode, OnnxValue
from dragonlite.onnx.idioms import use_idioms
from dragonlite.onnx.importing import ImportedModel, as_function
from dragonlite.onnx.lowering import lowered
from dragonlite.onnx.package import onnx_package
from dragonlite.onnx.serializing import serialized
from dragonlite.onnx.writer import Writer
from dragonlite.runtime.function import Function

_IMAGE_AXES = "batch", "channels", "height", "width"


def export(
    model: Model | Function,
    path: StrPath,
    *,
    examples: Sequence[ArrayLike] | NDArray[Any] | None = None,
    outputs: str | Sequence[str] | None = None,
    fixed_size: bool = False,
    fixed_batch: bool = False,
) -> None:
    """Write a Caffe net, a function or a model as an ONNX file, with its weights as they are now.

    For a net, `outputs` names blobs to give in place of its own outputs. Its image size is free,
    unless its layers or `fixed_size` hold that as the blobs have it now. So is its first axis,
    unless `fixed_batch` holds every size.
    `examples` has an array for each input of a model, or of a function that declares no shapes.
    """
    if isinstance(examples, np.ndarray):  # its rows are not separate inputs
        examples = [examples]
    if isinstance(model, Net) and examples is None:
        names = [outputs] if isinstance(outputs, str) else outputs
        content = net_as_onnx(model, names, fixed_size, fixed_batch)
    elif not isinstance(model, Model | Function):
        message = f"a {type(model).__name__} cannot be exported"
        raise DTypeError(message, fix="give a caffe.Net, a function or an nn.Model")
    elif isinstance(model, Net) or outputs or fixed_size or fixed_batch:
        fix = "for a net, reshape its input blobs; for a function, declare its tensors' shapes"
        raise ArgumentError(
            "only a net takes outputs and fixed sizes, and it takes no examples", fix=fix
        )
    elif isinstance(model, ImportedModel):
        content = _as_onnx(sources.of_function(as_function(model), examples))
    elif isinstance(model, Function):
        content = _as_onnx(sources.of_function(model, examples))
    else:
        content = _as_onnx(sources.of_model(model, examples))
    with atomic_write(path) as file:
        file.write(content)


def net_as_onnx(
    net: Net, outputs: Sequence[str] | None, fixed_size: bool, fixed_batch: bool
) -> bytes:
    """The ONNX file of a net, with as many of its input sizes left free as can be."""
    *freer, last = sources.of_net(net, outputs, fixed_size, fixed_batch)
    for source in freer:
        with suppress(ExportError):  # SPP, for one, has a form only for a known size
            return _as_onnx(source)
    return _as_onnx(last)


def _as_onnx(source: sources.ExportGraph) -> bytes:
    onnx_package()
    leaves = {x: Tensor.leaf(x.shape, x.dtype) for x in source.inputs}
    named = zip(leaves.values(), source.input_names, strict=True)
    requirements = [r for x in ancestors(source.outputs, leaves) for r in x.requirements]
    writer = Writer({x: OnnxValue(name, x.dtype) for x, name in named}, requirements)
    roots, body = lowered(source.outputs, leaves), writer.body
    body.outputs = writer.write(roots)
    use_idioms(body)
    made = {y for node in body.nodes for y in node.outputs}
    for index, (y, name) in enumerate(zip(body.outputs, source.output_names, strict=True)):
        if y in made:
            made.remove(y)
            y.name = name
        else:  # an input, a constant or an earlier output
            body.outputs[index] = OnnxValue(name, y.dtype)
            body.nodes.append(OnnxNode("Identity", [y], [body.outputs[index]], {}))
    shapes = [x.shape for x in (*source.inputs, *roots)]
    return serialized(body, source.title, shapes, _symbol_names(source))


def _symbol_names(source: sources.ExportGraph) -> dict[Dim, str]:
    """The name in the file of each input size that is left free, such as "batch"."""
    names: dict[Dim, str] = {}
    for x, owner in zip(source.inputs, source.input_names, strict=True):
        for axis, dim in enumerate(x.shape):
            if isinstance(dim, Size):
                name = _IMAGE_AXES[axis] if x.ndim == 4 or not axis else f"axis{axis}"
                names.setdefault(dim, f"{owner}_{name}" if len(source.inputs) > 1 else name)
    return names
