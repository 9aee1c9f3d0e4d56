"""The zoo's trained nets, with the inputs that its own checks feed them."""

import json
import sys
from pathlib import Path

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
