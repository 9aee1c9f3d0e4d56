"""What can be exported, as one graph of primitives: a net, a function or a model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.caffe import Net
from dragonlite.caffe.engine.net import engine_of
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import Shape, Size, example, replaced, symbol
from dragonlite.errors import ArgumentError, ExportError, ShapeError
from dragonlite.graph.deferred import tensors_in
from dragonlite.graph.requirements import Binder
from dragonlite.graph.scopes import phase_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, leaves
from dragonlite.nn.model import Model
from dragonlite.runtime.function import Function, function, internals_of

# Pixels that are added to an image's sides, to test whether a net takes other sizes. There are
# several, since a U-shaped net accepts only multiples of its total stride.
_GROWTHS = (64, 192, 480)


class ExportGraph(NamedTuple):
    """A graph to export, with the names that its inputs and outputs are to have."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    input_names: list[str]
    output_names: list[str]
    title: str = ""


def _names(tensors: Sequence[Tensor], stem: str) -> list[str]:
    numbered = len(tensors) > 1
    return [x.stated_name or (f"{stem}_{i}" if numbered else stem) for i, x in enumerate(tensors)]


def of_function(call: Function, examples: Sequence[ArrayLike] | None = None) -> ExportGraph:
    definition, graph, last_shapes = internals_of(call)
    if call.updater or definition.updates or not definition.outputs:
        message = "an exported graph only computes outputs, and changes no variable"
        raise ExportError(message, fix="export a function with outputs, and no updater or updates")
    if examples is not None:
        if len(examples) != len(graph.inputs):
            message = f"there are {len(examples)} examples for {len(graph.inputs)} inputs"
            raise ArgumentError(message, fix="give a list with an array for each input")
        form = graph.form_for(tuple(np.shape(x) for x in examples))
    elif all(x.spec for x in graph.inputs):
        form = graph.specialize((), tuple(tuple(map(example, x.shape)) for x in graph.inputs))
    elif last_shapes is not None:
        form = graph.form_for(last_shapes)
    else:
        unknown = next(x for x in graph.inputs if not x.spec)
        fix = "declare its shape, call the function once, or pass examples=[array, ...]"
        raise ExportError(f"the shape of {unknown.label} is not known", fix=fix)
    outputs = form.outputs[: len(definition.outputs)]
    input_names = list(definition.input_names) or _names(graph.inputs, "input")
    output_names = list(definition.output_names) or _names(definition.outputs, "output")
    return ExportGraph(form.inputs, outputs, input_names, output_names)


def of_model(model: Model, examples: Sequence[ArrayLike] | None) -> ExportGraph:
    if examples is None:
        fix = "pass examples=[array, ...], with an array for each of its inputs"
        raise ExportError(f"the inputs of {type(model).__name__} are not known", fix=fix)
    dtypes = [np.asarray(x).dtype for x in examples]
    inputs = [Tensor(dtype=FLOAT32 if dtype.kind == "f" else dtype) for dtype in dtypes]
    with phase_scope("TEST"):
        call = function(inputs, tensors_in(model(*inputs)))
    return of_function(call, examples)._replace(title=type(model).__name__)


def of_net(
    net: Net, outputs: Sequence[str] | None, fixed_size: bool, fixed_batch: bool
) -> Iterator[ExportGraph]:
    """The graphs of a net to try exporting, from most sizes left free to the fewest."""
    shapes = [blob.shape for blob in engine_of(net).feeds]
    names = list(outputs or _ends(net))
    if not (fixed_size or fixed_batch):
        # A recurrent net's inputs are (time, batch, ...); any other's are (batch, channels, ...).
        recurrent = any(layer.kind.recurrent for layer in engine_of(net).layers)
        free = [[1] if recurrent else range(2, len(shape)) for shape in shapes]
        try:
            source = _called(
                net, [_freed(s, [0, *axes]) for s, axes in zip(shapes, free, strict=True)], names
            )
        except ShapeError:
            pass
        else:
            if recurrent or _takes_other_sizes(source):
                yield source
    yield _called(net, [_freed(shape, [] if fixed_batch else [0]) for shape in shapes], names)


def _ends(net: Net) -> list[str]:
    """The net's outputs; or, if Silence layers take them all, what those take."""
    silenced = (x for x in engine_of(net).layers if x.kind.silences)
    return net.outputs or [blob.name for layer in silenced for blob in layer.bottoms]


def _freed(shape: tuple[int, ...], axes: Sequence[int]) -> Shape:
    """`shape`, with a new symbol for the size of each of these axes."""
    dims: Shape = shape
    for axis in axes:
        if axis < len(shape):
            dims = replaced(dims, axis, symbol(f"size {axis}", max(shape[axis], 1)))
    return dims


def _called(net: Net, shapes: Sequence[Shape], outputs: list[str]) -> ExportGraph:
    """The graph of the net's TEST pass, for inputs of these shapes."""
    inputs = [Tensor.leaf(shape, FLOAT32) for shape in shapes]
    with phase_scope("TEST"):
        source = of_function(function(inputs, net(*inputs, outputs=outputs)))
    read = set(leaves(source.outputs))
    feeds = zip(source.inputs, engine_of(net).feeds, strict=True)
    used = {x: blob.name for x, blob in feeds if x in read or blob.name in net.inputs}
    return ExportGraph(
        list(used), source.outputs, list(used.values()), outputs, engine_of(net).name
    )


def _takes_other_sizes(source: ExportGraph) -> bool:
    """Whether the graph accepts images of some size other than its example's."""
    requirements = [r for node in ancestors(source.outputs) for r in node.requirements]
    binder = Binder([x.shape for x in source.inputs], requirements)
    binder.forget_the_undetermined()
    for growth in _GROWTHS:
        shapes = [
            tuple(
                example(d) + growth * (i > 1 and isinstance(d, Size)) for i, d in enumerate(x.shape)
            )
            for x in source.inputs
        ]
        try:
            binder.bind(shapes, source.input_names)
        except ShapeError:
            continue
        return True
    return False
