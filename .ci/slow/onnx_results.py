"""Exports the trained nets of the zoo in sys.argv[1], for ONNX Runtime and for our importer."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from trained_nets import difference, trained_nets

import dragonlite.caffe as caffe
from dragonlite.onnx import backend, export

TOLERANCE = 1e-3


def largest_difference(net, session, imported, inputs):
    for name, array in inputs.items():
        net.blobs[name].reshape(*array.shape)
    expected = net.forward(**inputs)
    returned = imported.run(inputs)
    found = [*session.run(list(expected), inputs), *(returned[name] for name in expected)]
    return max(map(difference, found, [*expected.values()] * 2))


failed = compared = 0
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "net.onnx")
    for entry, prototxt, weights, inputs in trained_nets(sys.argv[1]):
        net = caffe.Net(prototxt, caffe.TEST, weights=weights)
        export(net, path)
        model = onnx.load(path)
        onnx.checker.check_model(model, full_check=True)
        session = onnxruntime.InferenceSession(path)
        imported = backend.prepare(path)
        doubled = {name: np.concatenate([x, x[..., ::-1]]) for name, x in inputs.items()}
        error = max(
            largest_difference(net, session, imported, batch) for batch in (inputs, doubled)
        )
        good = error <= TOLERANCE and not any(node.domain for node in model.graph.node)
        failed, compared = failed + (not good), compared + 1
        verdict = "ok  " if good else "FAIL"
        print(f"{verdict} {entry['id']}: {error:.1e}, {len(model.graph.node)} nodes", flush=True)
sys.exit(failed > 0 or not compared)
