"""A small net for each compiled layer of the later forks, with what the fork's source computes."""

from tests.support.forks import detection, faces, flow, pixels, sequences, vendors
from tests.support.forks.table import CASES, DIFFS, FORMULAS, UNTRUE

__all__ = [
    "CASES",
    "DIFFS",
    "FORMULAS",
    "UNTRUE",
    "detection",
    "faces",
    "flow",
    "pixels",
    "sequences",
    "vendors",
]
