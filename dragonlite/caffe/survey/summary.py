"""A net's figures, layer by layer: as data for JSON, and as a table."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dragonlite.caffe.formats.hdf5_weights import read_hdf5_weights
from dragonlite.caffe.formats.stored_blob import StoredBlob
from dragonlite.caffe.formats.weights import is_hdf5, read_caffemodel
from dragonlite.caffe.survey.walk import Facts
from dragonlite.errors import caution
from dragonlite.report.table import scaled, shape_text, table

_FLOAT_BYTES = 4

Stored = Mapping[str, Mapping[int, StoredBlob]]


def read_stored(path: str) -> Stored:
    if is_hdf5(path):
        return read_hdf5_weights(path)
    return {x.name: dict(enumerate(x.blobs)) for x in read_caffemodel(path) if x.blobs}


def _statistics(blob: StoredBlob) -> dict[str, Any]:
    """A blob's shape, range, NaNs and infinities. The range is finite, to be valid JSON."""
    finite = blob.data[np.isfinite(blob.data)]
    nans = int(np.isnan(blob.data).sum())
    return {
        "shape": list(blob.data.shape),
        "min": float(finite.min()) if finite.size else None,
        "max": float(finite.max()) if finite.size else None,
        "nan": nans,
        "infinite": blob.data.size - finite.size - nans,
    }


def _weights(facts: Facts, stored: Stored) -> list[dict[str, Any]]:
    blobs = stored.get(facts.spec.proto.name, {})
    for index, shape in enumerate(facts.parameters):
        if index in blobs and not blobs[index].fits(shape):
            found = blobs[index].data.shape
            message = f"parameter {index} has shape {shape}, but {found} in the weights"
            caution(str(facts.spec.error(message)))
    return [_statistics(blob) for blob in blobs.values()]


def summary_of(name: str, layers: Sequence[Facts], stored: Stored | None) -> dict[str, Any]:
    """Each layer's figures and their totals, as data for JSON.

    A shared parameter counts at its first layer, and a top made in place takes no memory.
    """
    rows: list[dict[str, Any]] = []
    shared: set[str] = set()
    for facts in layers:
        layer, count = facts.spec.proto, 0
        for index, shape in enumerate(facts.parameters):
            key = layer.param[index].name if index < len(layer.param) else ""
            count += 0 if key and key in shared else math.prod(shape)
            shared.add(key)
        tops = list(zip(layer.top, facts.tops, strict=True))
        fresh = (shape for top, shape in tops if shape is not None and top not in layer.bottom)
        rows.append(
            {
                "name": layer.name,
                "type": layer.type,
                "bottoms": list(layer.bottom),
                "tops": dict(tops),
                "assumed": facts.assumed,
                "parameters": count,
                "flops": facts.flops,
                "bytes": _FLOAT_BYTES * sum(map(math.prod, fresh)),
            }
        )
        if stored is not None and facts.parameters:
            rows[-1]["weights"] = _weights(facts, stored)
    totals = {key: sum(row[key] for row in rows) for key in ("parameters", "flops", "bytes")}
    return {"name": name, "layers": rows, **totals}


def _range_cells(row: Mapping[str, Any]) -> list[str]:
    blobs = row.get("weights")
    if not blobs:
        return ["", "not in the file" if blobs is not None and row["parameters"] else ""]
    ranges = ["none" if x["min"] is None else f"{x['min']:.3g} to {x['max']:.3g}" for x in blobs]
    counts = {"NaN": sum(x["nan"] for x in blobs), "infinite": sum(x["infinite"] for x in blobs)}
    return ["; ".join(ranges), ", ".join(f"{n:,} {kind}" for kind, n in counts.items() if n)]


def summary_lines(summary: Mapping[str, Any]) -> list[str]:
    rows = [
        [
            row["name"],
            row["type"],
            ", ".join(map(shape_text, row["tops"].values())) + " (assumed)" * row["assumed"],
            f"{row['parameters']:,}" if row["parameters"] else "",
            scaled(row["flops"]) if row["flops"] else "",
            scaled(row["bytes"], "B") if row["bytes"] else "",
            *_range_cells(row),
        ]
        for row in summary["layers"]
    ]
    headings = ["Layer", "Type", "Output", ">Parameters", ">FLOPs", ">Memory", "Ranges", "Problems"]
    parameters = summary["parameters"]
    complete = all(None not in row["tops"].values() for row in summary["layers"])
    total = (
        f"{'Total' if complete else 'At least'}: "
        f"{parameters:,} parameters ({scaled(_FLOAT_BYTES * parameters, 'B')}), "
        f"{scaled(summary['flops'], 'FLOPs')} and {scaled(summary['bytes'], 'B')} of blobs "
        "for a forward pass."
    )
    return [*table(headings, rows), "", total]
