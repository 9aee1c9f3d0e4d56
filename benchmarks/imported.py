"""Time models that PyTorch has exported, on one input, against ONNX Runtime."""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import onnxruntime
from timing import ROUNDS, describe_machine, time_round
from torch_models import MODELS, example_for, exported
from worker import PAUSE_SECONDS
from workloads import Blobs

import dragonlite as dg

LEAST_RATIO, LEAST_MEAN = 1.0, 1.2


def ratio_for(name: str, path: Path) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = dg.get_num_threads()
    session, batch = (
        onnxruntime.InferenceSession(path, options),
        {"x": example_for(name, 1).numpy()},
    )
    start = time.perf_counter()
    model, x = dg.onnx.load(path), dg.Tensor("x", dtype=batch["x"].dtype)
    call = dg.function(x, model(x))
    ours, compiling = call(**batch), time.perf_counter() - start
    np.testing.assert_allclose(ours, session.run(None, batch)[0], atol=1e-3 * abs(ours).max())

    def timed(step: Callable[[Blobs], Blobs]) -> float:
        time.sleep(PAUSE_SECONDS)
        return time_round(step, [batch])

    steps = (lambda batch: session.run(None, batch)), (lambda batch: call(**batch))
    theirs, own = np.array([list(map(timed, steps)) for _ in range(ROUNDS)]).T
    ratio = median(theirs / own)
    print(
        f"{name:16}{median(own) * 1e3:8.2f}{median(theirs) * 1e3:8.2f}{ratio:7.2f}{compiling:9.1f}",
        flush=True,
    )
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument(
        "--folder", type=Path, help="keep the exported files here, for the next run"
    )
    parser.add_argument("--torchscript", action="store_true", help="use PyTorch's older exporter")
    arguments = parser.parse_args()
    print(describe_machine(["dragonlite", "torch", "onnxruntime"]))
    print(f"{'':16}{'ours ms':>8}{'ORT ms':>8}{'ratio':>7}{'first, s':>9}")
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            path = Path(arguments.folder or scratch, f"{name}{'-old' * arguments.torchscript}.onnx")
            if not path.exists():
                exported(name, str(path), not arguments.torchscript)
            ratios.append(ratio_for(name, path))
    print(f"geometric mean {geometric_mean(ratios):.2f}")
    return int(min(ratios) < LEAST_RATIO or geometric_mean(ratios) < LEAST_MEAN)


if __name__ == "__main__":
    sys.exit(main())
