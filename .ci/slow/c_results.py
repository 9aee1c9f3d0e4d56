"""Compiles the trained nets of the zoo in sys.argv[1], and races them from C against Python.

With a target, a C compiler and an emulator's command after that, it only checks one net there.
"""

import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from trained_nets import difference, trained_nets

import dragonlite.caffe as caffe

TOLERANCE = 1e-3
TIMER = """
#define _GNU_SOURCE
#include <time.h>
#include "net.h"
static int timed(dl_context *context) {
    struct timespec start, end;
    int turn;
    for (turn = 0; turn < 40; turn++) {
        clock_gettime(CLOCK_MONOTONIC, &start);
        if (dl_run(context)) return 1;
        clock_gettime(CLOCK_MONOTONIC, &end);
        fprintf(stderr, "%g\\n", end.tv_sec - start.tv_sec + 1e-9 * (end.tv_nsec - start.tv_nsec));
    }
    return 0;
}
#define dl_run timed
#include "example.c"
"""
zoo, *foreign = sys.argv[1:]
target, compiler, emulator = foreign or ("native", "cc", "")


def run(command, folder, given=b""):
    done = subprocess.run(command, cwd=folder, input=given, capture_output=True)
    assert not done.returncode, done.stderr.decode()
    return done


def from_c(program, folder, net, inputs):
    shapes = ["x".join(map(str, inputs[name].shape)) for name in net.inputs]
    given = b"".join(inputs[name].astype("<f4").tobytes() for name in net.inputs)
    return run([*shlex.split(emulator), program, "net.weights", *shapes], folder, given)


def largest_difference(folder, net, inputs):
    for name, array in inputs.items():
        net.blobs[name].reshape(*array.shape)
    expected = [y.copy() for y in net.forward(**inputs).values()]
    found = np.frombuffer(from_c("./example.exe", folder, net, inputs).stdout, "<f4")
    if found.size != sum(y.size for y in expected):
        return np.inf
    parts = np.split(found, np.cumsum([y.size for y in expected]))
    return max(difference(x.reshape(y.shape), y) for x, y in zip(parts, expected, strict=False))


def speed(folder, net, inputs):
    """Python's time for a pass, over C's. The two take turns."""
    Path(folder, "timer.c").write_text(TIMER)
    run(["cc", "timer.c", "net.o", "-lm", "-lpthread", "-o", "timer"], folder)
    ratios = []
    for _ in range(3):
        times = []
        for _ in range(40):
            start = time.perf_counter()
            net.forward()
            times.append(time.perf_counter() - start)
        theirs = map(float, from_c("./timer", folder, net, inputs).stderr.split())
        ratios.append(median(times) / median(theirs))
    return median(ratios)


failed = compared = 0
for entry, prototxt, weights, inputs in trained_nets(zoo):
    if foreign and "wechat" not in entry["id"].lower():
        continue
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "dragonlite", "compile", prototxt, weights, "-o", folder]
        run([*command, "--target", target], ".")
        run(
            [*shlex.split(compiler), "example.c", "net.o", "-lm", "-lpthread", "-o", "example.exe"],
            folder,
        )
        net = caffe.Net(prototxt, caffe.TEST, weights=weights)
        doubled = {name: np.concatenate([x, x[..., ::-1]]) for name, x in inputs.items()}
        error = max(largest_difference(folder, net, batch) for batch in (doubled, inputs))
        ratio = "" if foreign else f", {speed(folder, net, inputs):.2f} times Python's speed"
    failed, compared = failed + (not error <= TOLERANCE), compared + 1
    print(
        f"{'ok  ' if error <= TOLERANCE else 'FAIL'} {entry['id']}: {error:.1e}{ratio}", flush=True
    )
sys.exit(failed > 0 or not compared)
