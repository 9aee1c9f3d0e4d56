"""Prints the error of each trained net of the zoo in sys.argv[1], in each narrow precision.

It is the 2-norm of the change in an output, as a share of that output's, for the worst output. A
detector's outputs are what its last layer reads. Calibration never sees the input that is scored.
"""

import sys

import numpy as np
from trained_nets import trained_nets

import dragonlite as dg
import dragonlite.caffe as caffe

LIMITS = {"float16": 0.01, "bfloat16": 0.05, "int8": 0.2}


def results(net, inputs):
    for name, array in inputs.items():
        net.blobs[name].reshape(*array.shape)
    last = list(net.layer_dict)[-1]
    names = net.bottom_names[last] if net.layers[-1].type == "DetectionOutput" else net.outputs
    found = net.forward(names, **inputs)
    return [found[name].copy() for name in names]


def error(found, exact):
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, exact, strict=True))


def variations(inputs):
    """Mirrored, and shifted by a few pixels."""
    for shift in (1, 2, 3, 5):
        for step in (1, -1):
            yield {name: np.roll(x[..., ::step], shift, (-2, -1)) for name, x in inputs.items()}


failed = False
print(f"{'':24}{'float16':>9}{'bfloat16':>9}{'int8':>9}  layers in int8")
for entry, prototxt, weights, inputs in trained_nets(sys.argv[1]):
    net = caffe.Net(prototxt, caffe.TEST, weights=weights)
    exact, errors = results(net, inputs), {}
    for precision in ("float16", "bfloat16"):
        # The CPU has no float16 of its own, so the reference shows what its rounding would do.
        device = "reference" if precision == "float16" else "cpu"
        with dg.precision_scope(precision), dg.device_scope(device):
            narrow = caffe.Net(prototxt, caffe.TEST, weights=weights)
            errors[precision] = error(results(narrow, inputs), exact)
    layers = dg.quantize(net, variations(inputs)).layers
    errors["int8"] = error(results(net, inputs), exact)
    failed |= not all(errors[name] <= limit for name, limit in LIMITS.items())
    figures = "".join(f"{x:9.2%}" for x in errors.values())
    count = f"{sum(x.int8 for x in layers)} of {len(layers)}"
    print(f"{entry['id'].removeprefix('trained/'):24}{figures}  {count}", flush=True)
sys.exit(failed)
