"""The zoo's trained nets, with the inputs that its own checks feed them."""

import json
import sys
from pathlib import Path

import numpy as np

sys.dont_write_bytecode = True


def trained_nets(zoo):
    """Yields each one's entry, prototxt, weights and inputs."""
    zoo = Path(zoo)
    sys.path.insert(0, str(zoo))
    from check import make_input

    for entry in json.loads((zoo / "manifest.json").read_text())["entries"]:
        if entry["id"].startswith("trained/"):
            specs = entry["run"]["inputs"].items()
            inputs = {name: make_input(name, spec, zoo) for name, spec in specs}
            yield entry, str(zoo / entry["prototxt"]), str(zoo / entry["weights"]), inputs


def difference(actual, expected):
    if actual.shape != expected.shape:
        return np.inf
    if actual.shape[:2] + actual.shape[3:] == (1, 1, 7):
        # Boxes whose scores tie to rounding may swap, so each row meets its nearest.
        gaps = np.abs(actual[0, 0, :, None] - expected[0, 0]).max(2)
        scores = np.abs(actual[..., :3] - expected[..., :3]).max()
        return max(gaps.min(0).max(), gaps.min(1).max(), scores)
    return np.abs(actual - expected).max() / np.abs(expected).max()
