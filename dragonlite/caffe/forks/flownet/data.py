"""FlowNet's CustomData: records that hold several images and a flow, each in its own encoding."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.data.datum import image_of, parse_datum
from dragonlite.caffe.data.entries import Listed, Stored
from dragonlite.caffe.data.image_list import read_fields, whole_number
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.samples import Sample, SampleSource
from dragonlite.caffe.data.source import BatchSource, require_settings
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import given
from dragonlite.core.memory import Array
from dragonlite.errors import FormatError
from dragonlite.proto import Message

# A flow is stored in 16 bits, as so many steps to a pixel. The largest value stands for NaN.
_FLOW_STEPS, _UNKNOWN_FLOW = 32, 2**15 - 1
_CHAIRS_SIZE = 384, 512


def _decoded(datum: Message, p: Message) -> list[Array]:
    """The record's channels, cut at the slice points."""
    edges, size = [0, *p.slice_point, datum.channels], (datum.height, datum.width)
    fix = "check slice_point and encoding against the tool that wrote the database"
    if edges != sorted(set(edges)) or min(size) < 1:
        raise FormatError(
            f"its {datum.channels} channels of {size} cannot be cut at {edges[1:-1]}", fix=fix
        )
    if datum.float_data:
        return np.split(image_of(datum), edges[1:-1])
    parts, content = [], memoryview(datum.data)
    for count, encoding in zip(
        np.diff(edges), [*p.encoding, *[p.UINT8] * len(edges)], strict=False
    ):
        total = count * math.prod(size)
        nbytes = {p.UINT8: total, p.UINT16FLOW: 2 * total, p.BOOL1: (total + 7) // 8}[encoding]
        if len(content) < nbytes:
            raise FormatError("it has too few bytes", fix=fix)
        values: Array = np.frombuffer(
            content[:nbytes], "<i2" if encoding == p.UINT16FLOW else np.uint8
        )
        if encoding == p.UINT16FLOW:
            values = np.where(values == _UNKNOWN_FLOW, np.nan, values / _FLOW_STEPS)
        elif encoding == p.BOOL1:
            values = np.unpackbits(values, count=total, bitorder="little")
        parts.append(values.reshape(count, *size))
        content = content[nbytes:]
    return parts


class _Selection(Stored):
    """The preselected records, in one order for all passes."""

    def __init__(self, p: Message):
        self._p = p
        super().__init__(p.source, p.backend, shuffle=True)

    def listed(self, records: list[tuple[str, Any]]) -> Listed:
        p = self._p
        if p.preselection_file:
            lines = read_fields(p.preselection_file, "preselection_file", "label", whole_number)
            if len(lines) != len(records):
                raise FormatError(
                    f"{p.preselection_file!r} has {len(lines)} lines for {len(records)} records",
                    fix="give one for each",
                )
            records = [
                x
                for x, (_, (label,)) in zip(records, lines, strict=True)
                if label == p.preselection_label
            ]
        if p.rand_permute:
            records = [
                records[n]
                for n in np.random.default_rng(p.rand_permute_seed).permutation(len(records))
            ]
        if not (
            records := records[max(p.range_start, 0) : None if p.range_end < 0 else p.range_end + 1]
        ):
            raise FormatError(
                "no record is selected", fix="check preselection_label, range_start and range_end"
            )
        return Listed(records, shuffle=False)


class _Source(SampleSource):
    def __init__(self, ctx: LayerContext):
        require_settings(ctx.proto, "data_param", "source", "batch_size")
        self._p = p = ctx.proto.data_param
        for name in given(ctx, "data_param", "crop_size", "mirror", "mean_file"):
            raise ctx.error(
                f"{name} is not supported here",
                f"data_param.{name}",
                "use a DataAugmentation layer",
            )
        if ctx.top_count - len(p.slice_point) not in (1, 2):
            raise ctx.error(
                f"it has {len(p.slice_point)} slice_point", "top", "give a top for each part"
            )
        super().__init__(ctx.proto, _Selection(p), p.batch_size, p.rand_skip)

    def sample(self, entry: bytes, rng: np.random.Generator, place: Place) -> Sample:
        p, datum = self._p, parse_datum(entry)
        shifts = np.split(
            np.array([*p.subtract, *[0] * datum.channels][: datum.channels], np.float32),
            p.slice_point,
        )
        parts = zip(_decoded(datum, p), shifts, strict=True)
        return [
            *((x - shift[:, None, None]) * p.scale for x, shift in parts),
            np.full((1, 1, 1), datum.label),
        ]


def _assumed_tops(proto: Message, images: tuple[int, ...]) -> list[tuple[int, ...]]:
    """CustomData's shapes with no database: Flying Chairs', or Flying Things' if so named."""
    p = proto.data_param
    size = (540, 960) if "things" in p.source.lower() else _CHAIRS_SIZE
    counts = np.diff([0, *p.slice_point, max(p.slice_point, default=2) + 1]).tolist()
    return [*((images[0], count, *size) for count in counts), (images[0], 1, 1, 1)]


@layer(
    "CustomData",
    0,
    (1, None),
    kind="source",
    source_block="data_param",
    assumed_shapes=_assumed_tops,
)
def custom_data(ctx: LayerContext) -> BatchSource:
    return read_ahead(ctx, _Source(ctx))
