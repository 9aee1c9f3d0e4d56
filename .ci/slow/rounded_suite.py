"""A suite of recorded cases on the GPU, in a precision that is too coarse for its own tolerances.

usage: rounded_suite.py CONFORMANCE CASES PRECISION

Every case must run, and give finite arrays of the recorded shapes. Nearly all must also be
close to the record. A few cannot be, since rounding carries a value across a ReLU's kink, a
maximum or a threshold, or several steps of training enlarge it.
"""

import os
import sys
from pathlib import Path

import numpy as np

sys.dont_write_bytecode = True
sys.path.insert(0, sys.argv[1])

from harness import store  # noqa: E402
from harness.case import load_cases  # noqa: E402
from harness.runner import CaseFailed, Runner  # noqa: E402

#: As a share of an array's norm: some twenty roundings.
TOLERANCES = {"tf32": 0.01, "float16": 0.01, "bfloat16": 0.08}
MOST_FAR_OFF = 0.05


def worst_error(expected, actual):
    errors = [(0.0, "")]
    for key, want in expected.items():
        if not isinstance(want, store.Values):
            continue
        got = actual.get(key)
        if got is None or got.shape != want.shape:
            raise CaseFailed(f"{key} is missing, or has another shape")
        if not np.isfinite(got.numbers).all():
            raise CaseFailed(f"{key} is not finite")
        scale = max(np.linalg.norm(want.numbers), want.min_scale * want.numbers.size**0.5, 1e-5)
        errors.append((np.linalg.norm(got.numbers - want.numbers) / scale, key))
    return max(errors)


def main(folder, precision):
    os.environ["DRAGONLITE_PRECISION"] = precision
    cases = [case for case in load_cases(folder) if not case.read_by_caffe]
    records = {}
    for family in {case.family for case in cases}:
        records |= store.load(folder / "expected" / f"{family}.npz")
    failed = far_off = rounded = 0
    with Runner("dragonlite.caffe", "gpu", folder, None, 300, None) as runner:
        for case in cases:
            try:
                error, key = worst_error(records[case.name], runner.run(case))
            except CaseFailed as failure:
                print(f"FAIL {case.name}: {failure}", flush=True)
                failed += 1
                continue
            rounded += error > 1e-4
            if error > max(TOLERANCES[precision], case.tolerance):
                print(f"far off: {case.name}, in {key}, by {error:.2g}", flush=True)
                far_off += 1
    print(
        f"{precision}: {len(cases)} cases; {rounded} show "
        f"rounding, {far_off} far off, {failed} failed"
    )
    sys.exit(int(failed or far_off > MOST_FAR_OFF * len(cases)))


if __name__ == "__main__":
    main(Path(sys.argv[2]), sys.argv[3])
