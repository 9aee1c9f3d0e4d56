"""Finds where a graph can read 8 bits, with which grids, and what each place costs in error."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dragonlite.base.progress import tracked
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.quantization import Grid
from dragonlite.core.storage import Storage
from dragonlite.errors import NonFiniteError
from dragonlite.graph.op import Contraction, PassThrough
from dragonlite.graph.primitives.activation import Relu
from dragonlite.graph.primitives.elementwise import Add, Where
from dragonlite.graph.primitives.pooling import IndexedMaxPool, MaxPool
from dragonlite.graph.primitives.views import Broadcast, Reshape, Transpose
from dragonlite.graph.quantizing import Site, quantized, sites_in
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.quantization.grids import Distribution
from dragonlite.runtime.function import function

# Each layer's error is measured by a pass of its own, on the first so many inputs.
_SAMPLES_FOR_ERRORS = 8


class Subject(NamedTuple):
    """A graph in float32, and for each batch the values of its inputs."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    batches: list[list[Array]]

    @property
    def nodes(self) -> list[Tensor]:
        given = set(self.inputs)
        return [x for x in ancestors(self.outputs, given) if x not in given]


def _source(x: Tensor, inputs: Collection[Tensor], *also: type) -> Tensor:
    """The tensor that `x` only selects elements from, so that all its readers share a grid."""
    selections = (Reshape, Transpose, PassThrough, MaxPool, IndexedMaxPool, *also)
    while isinstance(x.op, selections) and x not in inputs:
        x = x.inputs[0]
    return x


def useful_sites(subject: Subject) -> list[Site]:
    """The operands that are worth reading in int8.

    They are those of convolutions and products with weights, and of the sums and poolings between
    them.
    """
    nodes, inputs = subject.nodes, set(subject.inputs)
    varying = set(inputs)
    for node in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.add(node)
    sites = [x for x in sites_in(nodes) if x.operand in varying]
    chosen = {x for x in sites if x.has_weights and x.reader.inputs[1] not in varying}
    rounded = {_source(x.operand, inputs) for x in chosen}
    feeding = {_source(x.operand, inputs, Relu) for x in chosen}
    for site in reversed(sites):
        if site.has_weights or not _is_stored_term(site, varying, inputs):
            continue
        if site.reader in feeding or _source(site.operand, inputs) in rounded:
            chosen.add(site)
            feeding.add(_source(site.operand, inputs, Relu))
    return [site for site in sites if site in chosen]


def _is_stored_term(site: Site, varying: Collection[Tensor], inputs: Collection[Tensor]) -> bool:
    """Whether the site's operand is stored in memory, so that int8 saves traffic.

    Of a residual sum's two terms only the earlier is. The later one is added as it is computed.
    """
    if not isinstance(site.reader.op, Add):
        return True
    terms = [_source(x, inputs) for x in site.reader.inputs]
    if not all(x in varying and not isinstance(x.op, Broadcast) for x in terms):
        return False
    return site.position == (terms[1].serial < terms[0].serial)


def grids_for(subject: Subject, sites: Sequence[Site]) -> dict[Site, Grid]:
    """The grid of each site, from two passes over the batches: for ranges, then histograms."""
    sources = {site: _source(site.operand, set(subject.inputs)) for site in sites}
    found = {x: Distribution() for x in sources.values()}
    watch = function(subject.inputs, list(found))
    for batch in tracked(subject.batches, "Finding ranges"):
        for (x, distribution), values in zip(found.items(), watch(*batch), strict=True):
            if not np.isfinite(values).all():
                raise NonFiniteError(
                    f"{x.label} has a NaN or an infinity on a batch for calibration",
                    origin=x.origin,
                    fix="look for one in the batches and in the weights",
                )
            distribution.extend(values)
    for batch in tracked(subject.batches, "Counting values"):
        for distribution, values in zip(found.values(), watch(*batch), strict=True):
            distribution.count(values)
    grids = {x: distribution.grid() for x, distribution in found.items()}
    return {site: grids[x] for site, x in sources.items()}


class Trial:
    """The graph with a switch for each layer, so that one compiled function tries any choice."""

    def __init__(
        self, subject: Subject, grids: Mapping[Site, Grid], layers: Mapping[Site, Hashable]
    ):
        self._switches = {layer: Storage((), FLOAT32) for layer in layers.values()}
        leaves = {layer: Tensor.leaf((), FLOAT32, x) for layer, x in self._switches.items()}

        def choose(site: Site, rounded: Tensor, exact: Tensor) -> Tensor:
            return Where()(leaves[layers[site]] > 0, rounded, exact)

        heads = quantized(_heads(subject), grids, set(subject.inputs), choose)
        self._run = function(subject.inputs, heads)
        counts = np.cumsum([len(np.atleast_1d(batch[0])) for batch in subject.batches])
        self._batches = subject.batches[: np.searchsorted(counts, _SAMPLES_FOR_ERRORS) + 1]
        self._exact = self._results(())

    def _results(self, chosen: Collection[Hashable]) -> list[Array]:
        for layer, switch in self._switches.items():
            if switch.read() != (layer in chosen):  # a write has the weights prepared again
                switch.write(np.array(layer in chosen, FLOAT32))
        by_head = zip(*(self._run(*batch) for batch in self._batches), strict=True)
        return [np.concatenate([x.ravel() for x in some], dtype=np.float64) for some in by_head]

    def error(self, chosen: Collection[Hashable]) -> float:
        """The largest relative error of any head, in the 2-norm, with `chosen` layers in int8."""
        return max(map(_relative_error, self._results(chosen), self._exact))


def _heads(subject: Subject) -> list[Tensor]:
    """The last convolutions and products, at which errors are measured.

    After them, a softmax would hide errors, and a detector's choice of boxes would exaggerate them.
    """
    nodes = subject.nodes
    followed: set[Tensor] = set()
    for node in reversed(nodes):
        if node in followed or isinstance(node.op, Contraction):
            followed.update(node.inputs)
    return [x for x in nodes if isinstance(x.op, Contraction) and x not in followed]


def _relative_error(found: Array, exact: Array) -> float:
    if found.shape != exact.shape:  # a host operator has found other boxes
        return math.inf
    gap, size = float(np.linalg.norm(found - exact)), float(np.linalg.norm(exact))
    return gap / size if size else math.inf if gap else 0.0
