"""`quantize`, and its report."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np

from dragonlite.base.progress import tracked
from dragonlite.caffe.engine.net import Net
from dragonlite.core.quantization import TOLERANCE
from dragonlite.errors import ArgumentError, DTypeError, blaming, did_you_mean
from dragonlite.graph.scopes import current_origin
from dragonlite.quantization.calibration import Trial, grids_for, useful_sites
from dragonlite.quantization.subjects import Quantizable, QuantizableFunction, QuantizableNet
from dragonlite.report.table import table
from dragonlite.runtime.function import Function


class LayerError(NamedTuple):
    #: A layer's name and type; in a function, a line of the script and an operator.
    name: str
    type: str
    #: By what share the results change if this layer alone is in int8.
    error: float
    #: False if it was kept in float.
    int8: bool


class QuantizationReport(NamedTuple):
    """What `quantize` found. It prints as a table."""

    layers: list[LayerError]
    #: By what share the results change, with all the layers as they now are.
    error: float

    def __str__(self) -> str:
        rows = [
            [x.name, x.type, f"{x.error:.2%}", "int8" if x.int8 else "float"] for x in self.layers
        ]
        count = sum(x.int8 for x in self.layers)
        total = f"{count} of {len(rows)} layers are in int8, with an error of {self.error:.2%}."
        return "\n".join([*table(["Layer", "Type", ">Error alone", "Runs in"], rows), total])


def quantize(
    model: Net | Function,
    batches: Iterable[object],
    *,
    tolerance: float = TOLERANCE,
    keep_float: Iterable[str] = (),
) -> QuantizationReport:
    """Make a net or a function run in int8, calibrated on a few `batches` of typical inputs.

    A batch is a dict of arrays by the inputs' names, a tuple of arrays, or the only input's array.
    A layer stays in float if its own error is above `tolerance`, or if `keep_float` names it.
    """
    with blaming(current_origin()):
        if not (isinstance(tolerance, Real) and tolerance >= 0):
            raise ArgumentError(f"the tolerance is {tolerance!r}", fix="give a share, such as 0.03")
        target = _quantizable(model, _listed(batches))
        found = {site: target.layer_of(site) for site in useful_sites(target.subject)}
        layers = {site: layer for site, layer in found.items() if layer}
        if not any(site.has_weights for site in layers):
            message = "there is no convolution or product with weights for int8 to speed up"
            raise ArgumentError(message, fix="run it as it is")
        kept = _known_names(keep_float, [layer.name for layer in layers.values()])
        grids = grids_for(target.subject, list(layers))
        trial, distinct = Trial(target.subject, grids, layers), dict.fromkeys(layers.values())
        errors = {x: trial.error({x}) for x in tracked(list(distinct), "Trying each layer")}
        chosen = {x for x, error in errors.items() if error <= tolerance and x.name not in kept}
        lines = [LayerError(x.name, x.type, error, x in chosen) for x, error in errors.items()]
        report = QuantizationReport(lines, trial.error(chosen))
        target.adopt({site: grid for site, grid in grids.items() if layers[site] in chosen})
    return report


def _listed(batches: Iterable[object]) -> list[object]:
    fix = "give a list of a few batches of typical inputs, such as [{'data': images}]"
    if isinstance(batches, Mapping | np.ndarray | str) or not isinstance(batches, Iterable):
        raise DTypeError(f"the batches cannot be one {type(batches).__name__}", fix=fix)
    if not (listed := list(batches)):
        raise ArgumentError("there is no batch to calibrate on", fix=fix)
    return listed


def _quantizable(model: object, batches: Sequence[object]) -> Quantizable:
    if isinstance(model, Net):
        return QuantizableNet(model, batches)
    if isinstance(model, Function):
        return QuantizableFunction(model, batches)
    raise DTypeError(
        f"a {type(model).__module__}.{type(model).__name__} cannot be quantized",
        fix="give a caffe.Net or a function; dnn reads the file that a quantized caffe.Net saves",
    )


def _known_names(given: Iterable[str], known: Sequence[str]) -> set[str]:
    names = {given} if isinstance(given, str) else set(given)
    for name in names.difference(known):
        fix = did_you_mean(str(name), known) or "the report lists those that it would"
        raise ArgumentError(f"there is no layer {name!r} that would run in int8", fix=fix)
    return names
