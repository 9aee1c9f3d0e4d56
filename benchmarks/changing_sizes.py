"""Race MTCNN's nets against real Caffe when every input has a size not seen before."""

from __future__ import annotations

import time

import numpy as np
from contenders import CONTENDERS, SUBJECT
from timing import describe_machine, peak_megabytes
from workloads import WORKLOADS


def main() -> None:
    if not CONTENDERS["caffe"].available:
        raise SystemExit("set CAFFE_PYTHON to a Python that has Caffe")
    print(describe_machine(["dragonlite"]))
    random = np.random.default_rng(0)
    sides = [divmod(x, 288) for x in random.choice(288**2, 200, replace=False)]
    races = {
        "pnet-infer": [(1, 3, 12 + height, 12 + width) for height, width in sides],
        "rnet-infer": [(batch, 3, 24, 24) for batch in range(1, 101)],
    }
    for name, shapes in races.items():
        batches = [{"data": random.standard_normal(shape, np.float32)} for shape in shapes]
        print(f"{name}, {len(shapes)} sizes, compiling included")
        for contender in (SUBJECT, "caffe"):
            step, seconds, before = (
                CONTENDERS[contender].build(WORKLOADS[name]),
                0.0,
                peak_megabytes(),
            )
            if contender == "caffe":  # the pipe is no part of Caffe's time
                for batch in batches:
                    step(batch)
            for batch in batches:
                start = time.perf_counter()
                step(batch)
                seconds += time.perf_counter() - start
            growth = f", peak memory up {peak_megabytes() - before:.0f} MB" * (contender == SUBJECT)
            print(f"  {contender:12}{seconds:6.2f} s{growth}")


if __name__ == "__main__":
    main()
