"""Spans of time, as a file for Perfetto or chrome://tracing."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dragonlite.base.files import StrPath, atomic_write


class Span(NamedTuple):
    name: str
    milliseconds: float
    details: Mapping[str, object]


def write_trace(tracks: Mapping[str, Sequence[Span]], path: StrPath) -> None:
    """Write a trace file, in which each track's spans are laid end to end."""
    events: list[dict[str, object]] = []
    for number, (track, spans) in enumerate(tracks.items(), 1):
        place, start = {"pid": 1, "tid": number}, 0
        events.append({"name": "thread_name", "ph": "M", "args": {"name": track}, **place})
        for name, milliseconds, details in spans:
            length = round(milliseconds * 1e6)  # whole nanoseconds, so that spans never overlap
            times = {"ts": start / 1000, "dur": length / 1000}
            events.append({"name": name, "ph": "X", "args": details, **times, **place})
            start += length
    with atomic_write(path) as file:
        file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())
