"""PGM and PPM files, with the numbers that OpenCV gives. Pillow would rescale them."""

from __future__ import annotations

import re

import numpy as np
from numpy.typing import NDArray

_GAP = rb"(?:\s|#[^\r\n]*+)++"
_HEADER = re.compile(rb"P([2356])%s(\d{1,9})%s(\d{1,9})%s(\d{1,5})\s" % (_GAP, _GAP, _GAP))
_COMMENT = re.compile(rb"#[^\r\n]*")


def read_netpbm(content: bytes) -> NDArray[np.uint8] | None:
    """The pixels as (height, width, channels), or None for a file of another kind."""
    if not (match := _HEADER.match(content)):
        return None
    kind, width, height, most = map(int, match.groups())
    channels, is_text, data = 3 if kind % 3 == 0 else 1, kind < 5, content[match.end() :]
    count = height * width * channels
    if not count or not 0 < most < 65536:
        raise ValueError("its header is damaged")
    if is_text:
        values = np.array(_COMMENT.sub(b"", data).split()[:count], np.int64).clip(0, most)
        values = values * 255 // most if most < 256 else values
    else:
        values = np.frombuffer(data, ">u2" if most > 255 else "u1", count)
    return (values >> 8 if most > 255 else values).astype(np.uint8).reshape(height, width, channels)
