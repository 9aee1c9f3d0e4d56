"""Usage: arm_dots.py COMPILER QEMU

Arm's own sdot and bfmmla give the reference's results in a C program.
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import dragonlite as dg
import dragonlite.caffe as caffe

compiler, qemu = map(shlex.split, sys.argv[1:])
prototxt = str(Path(__file__).parents[2] / "tests/quantization/version_1.prototxt")
dg.set_random_seed(0)
images = np.random.default_rng(0).standard_normal((5, 3, 8, 8), np.float32)

with tempfile.TemporaryDirectory() as folder, dg.device_scope("reference"):
    with dg.precision_scope("bfloat16"):
        halved = caffe.Net(prototxt, caffe.TEST)
    halved.save(f"{folder}/net.caffemodel")
    whole = caffe.Net(prototxt, f"{folder}/net.caffemodel", caffe.TEST)
    dg.quantize(whole, [images])
    whole.save(f"{folder}/net.int8")
    for net, flags, tolerance in [
        (whole, ["net.int8"], 1e-6),
        (halved, ["net.caffemodel", "--precision", "bfloat16"], 5e-3),
    ]:
        target = ["--target", "linux-arm64-dotprod-bf16", "-o", "."]
        for command in (
            [sys.executable, "-m", "dragonlite", "compile", prototxt, *flags, *target],
            [*compiler, "example.c", "net.o", "-lm", "-lpthread", "-o", "example"],
        ):
            subprocess.run(command, cwd=folder, check=True)
        new, old = (
            subprocess.run(
                [*qemu, "-cpu", processor, "example", "net.weights", "5x3x8x8"],
                cwd=folder,
                input=images.tobytes(),
                capture_output=True,
            )
            for processor in ("max", "cortex-a53")
        )
        expected = net.forward_all(data=images)["y"].ravel()
        error = np.abs(np.frombuffer(new.stdout, "<f4") - expected).max() / np.abs(expected).max()
        print(f"{flags[-1]}: {error:.1e}. Without the instruction: {old.stderr.decode().strip()}")
        if not error <= tolerance or old.returncode != 1:
            sys.exit("FAILED")
