"""Every net of the zoo in sys.argv[1] that runs and exports gives the same results imported."""

import json
import os
import sys
import tempfile
from pathlib import Path

from trained_nets import difference

import dragonlite.caffe as caffe
from dragonlite.onnx import ExportError, backend, export

TOLERANCE = 1e-3

zoo = Path(sys.argv[1]).resolve()
sys.path.insert(0, str(zoo))
from check import forward, make_input  # noqa: E402

failed = compared = 0
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "net.onnx")
    for entry in json.loads((zoo / "manifest.json").read_text())["entries"]:
        if "run" not in entry:
            continue
        net = forward(caffe, entry, os.fspath(zoo), os.fspath(zoo))
        try:
            export(net, path)
        except ExportError as error:
            print(f"not exported {entry['id']}: {error.message}")
            continue
        specs = entry["run"]["inputs"].items()  # a layer may have overwritten the input blob
        found = backend.run_model(path, {x: make_input(x, spec, zoo) for x, spec in specs})
        outputs = [(found[x], net.blobs[x].data) for x in net.outputs if net.blobs[x].data.any()]
        error = max((difference(*pair) for pair in outputs), default=0)
        failed, compared = failed + (not error <= TOLERANCE), compared + 1
        print(f"{'ok  ' if error <= TOLERANCE else 'FAIL'} {entry['id']}: {error:.1e}", flush=True)
sys.exit(failed > 0 or not compared)
