"""Run the GPU tests in strict mode, then race PyTorch on the GPU. Nothing need be installed.

With no GPU, count each race's launches, bytes and time in Python.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(1, str(HERE.parent))  # a bare checkout is not installed

import numpy as np  # noqa: E402
from gpu_race import BEST_TUNED, EAGER, RACES, SUBJECT, TUNED, Result  # noqa: E402

from dragonlite.backends.cuda.driver import gpu_count  # noqa: E402
from dragonlite.errors import DeviceError  # noqa: E402
from dragonlite.graph.scopes import Device  # noqa: E402
from dragonlite.runtime.devices import backend_for  # noqa: E402

# As a share of the fall in the loss. TF32 rounds each factor to 10 bits, and bfloat16 to 7. With
# "default", each side has its own defaults, and PyTorch's convolutions use TF32.
TOLERANCES = {"default": 0.1, "float32": 0.02, "tf32": 0.1, "bfloat16": 0.25}
JUDGED_PRECISIONS = ["default", "tf32", "bfloat16"]
SECONDS_A_PRECISION = 570
# The share of the time limit that the tests may take.
TEST_SHARE = 0.4
MOST_TEST_PROCESSES = 12
NO_TESTS_COLLECTED = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", help=f"default: {' '.join(RACES)}")
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=TOLERANCES,
        default=JUDGED_PRECISIONS,
        help=f"default: {' '.join(JUDGED_PRECISIONS)}",
    )
    parser.add_argument("--counts", action="store_true", help="only count, even with a GPU")
    parser.add_argument(
        "--tuned", nargs="*", choices=TUNED, default=list(TUNED), help="besides eager; default: all"
    )
    parser.add_argument(
        "--tests", nargs="*", default=["tests"], metavar="PATH", help="with no path, skip them"
    )
    parser.add_argument("--batch", type=int, default=0, help="in place of each net's first axis")
    parser.add_argument(
        "--seconds",
        type=float,
        help=f"time limit; default: {SECONDS_A_PRECISION} for each precision",
    )
    arguments = parser.parse_args()
    arguments.seconds = arguments.seconds or SECONDS_A_PRECISION * len(arguments.precision)
    if unknown := [name for name in arguments.races if name not in RACES]:
        parser.error(f"there is no race {unknown[0]!r}: choose from {', '.join(RACES)}")
    if arguments.batch < 0:
        parser.error("--batch must be positive")
    return arguments


def run_python(arguments: list[str], deadline: float) -> tuple[int | None, str]:
    """The status, which is None if time ran out, and the output."""
    paths = filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])
    variables = {
        "PYTHONPATH": os.pathsep.join(paths),
        "DRAGONLITE_STRICT": "1",
        "DRAGONLITE_GPU_PRECISION": "float32",
    }
    if (seconds := deadline - time.monotonic()) <= 0:
        return None, ""
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=HERE.parent,
            env={"GLOG_minloglevel": "2", **os.environ, **variables},
            capture_output=True,
            text=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as error:
        return None, (error.stdout or b"").decode(errors="replace")
    return done.returncode, done.stderr + done.stdout


def last_lines(text: str, count: int) -> str:
    return "\n".join(f"    {line}" for line in text.strip().splitlines()[-count:])


def run_tests(paths: list[str], deadline: float) -> bool:
    """In several processes, since most of the time goes to compiling."""
    shards = min(os.cpu_count() or 1, MOST_TEST_PROCESSES)
    command = ["-m", "pytest", "-q", "--tb=short", "-m", "gpu", "-p", "tests.bare"]
    command += ["-p", "no:cacheprovider", "--ignore=tests/cuda_on_host", *paths]

    def run(shard: int) -> tuple[int | None, str]:
        share = f"--shard={shard}/{shards}"
        return run_python([*command, share], deadline)

    with ThreadPoolExecutor(shards) as pool:
        results = list(pool.map(run, range(shards)))
    print("\nThe GPU tests, in strict mode")
    for status, output in results:
        if status is None:
            print("    OUT OF TIME")
        print(last_lines(output, 1 if status in (0, NO_TESTS_COLLECTED) else 40), flush=True)
    statuses = {status for status, _ in results}
    return statuses - {NO_TESTS_COLLECTED} == {0}


def report(race: str, results: dict[str, Result | str], precision: str, judged: bool) -> bool:
    """Print a race's table, and say whether all finished with the same losses.

    A string says why a contender has no result. `judged` adds the target.
    """
    timed = {name: result for name, result in results.items() if isinstance(result, Result)}
    subject, sound = timed.get(SUBJECT), len(timed) == len(results)
    print(f"\n{race + ', ' + precision:24}{'ms a step':>10}{'ratio':>8}{'difference':>12}")
    for name, result in results.items():
        if isinstance(result, str):
            print(f"  {name:22}{result}")
            continue
        line = f"  {name:22}{result.seconds * 1e3:10.3f}"
        if subject:
            gap = np.abs(np.subtract(result.losses, subject.losses)).max()
            difference = gap / np.ptp(subject.losses)
            agrees = bool(difference <= TOLERANCES[precision])
            sound &= agrees
            line += f"{result.seconds / subject.seconds:8.2f}{difference:12.0e}"
            line += "" if agrees else "  THE LOSSES DISAGREE"
        print(line)
    rivals = ("eager", EAGER, RACES[race][1]), ("compiled and graphed", [BEST_TUNED], 1.0)
    for kind, names, target in rivals:
        if judged and subject and (times := [timed[x].seconds for x in names if x in timed]):
            ratio = min(times) / subject.seconds
            verdict = "met" if ratio >= target else "MISSED"
            print(
                f"  {ratio:.2f} times as fast as {kind} PyTorch; "
                f"an H100's target, {target}: {verdict}"
            )
    return sound


def run_races(
    arguments: argparse.Namespace, precision: str, deadline: float
) -> dict[str, dict[str, Result | str]]:
    """One process at a time. What the targets need goes first, and slow compilers go last."""
    results: dict[str, dict[str, Result | str]] = {race: {} for race in arguments.races or RACES}

    def run(race: str, contender: str) -> None:
        eager = {n: r.seconds for n in EAGER if isinstance(r := results[race].get(n), Result)}
        layout = contender if contender in EAGER else min(eager, key=eager.get, default=EAGER[0])
        command = [
            str(HERE / "gpu_race.py"),
            race,
            precision,
            contender,
            layout,
            str(arguments.batch),
        ]
        status, output = run_python(command, deadline)
        if status == 0:
            results[race][contender] = Result(*json.loads(output.splitlines()[-1]))
        else:
            failure = f"FAILED\n{last_lines(output, 15)}"
            results[race][contender] = "OUT OF TIME" if status is None else failure

    for contenders in [(SUBJECT, *EAGER), *((name,) for name in arguments.tuned)]:
        for race in results:
            for contender in contenders:
                run(race, contender)
    return results


def print_counts(arguments: argparse.Namespace, deadline: float) -> bool:
    print("Counts for one step on an H100. They are not speeds: no kernel runs.")
    print(f"\n{'':20}{'launches':>9}{'MB moved':>10}   µs of Python: in step(2000), in step(1)")
    for race, precision in itertools.product(arguments.races or RACES, arguments.precision):
        status, output = run_python([str(HERE / "gpu_counts.py"), race, precision], deadline)
        if status != 0:
            print("OUT OF TIME" if status is None else f"FAILED\n{last_lines(output, 15)}")
            return False
        launches, nbytes, *seconds = json.loads(output.splitlines()[-1])
        times = "".join(f"{1e6 * x:{width}.1f}" for x, width in zip(seconds, (30, 12), strict=True))
        print(f"{race:10}{precision:10}{launches:9}{nbytes / 1e6:10.0f}{times}", flush=True)
    return True


def describe_gpu() -> str:
    cupy = backend_for(Device("gpu")).gpu.cupy
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    import torch

    return f"{name}; CuPy {cupy.__version__}, PyTorch {torch.__version__}"


def main() -> int:
    arguments, start = parse_arguments(), time.monotonic()
    if arguments.counts or not gpu_count():
        return 0 if print_counts(arguments, start + arguments.seconds) else 1
    try:
        print(describe_gpu(), flush=True)
    except (DeviceError, ImportError) as error:
        sys.exit(str(error))
    if simulated := "CUDA_ON_HOST" in os.environ:
        print("This GPU is simulated and PyTorch is on the CPU, so the times mean nothing.")
    checks = []
    if arguments.tests:
        checks.append(run_tests(arguments.tests, start + TEST_SHARE * arguments.seconds))
    judged = not simulated and not arguments.batch
    for precision in arguments.precision:
        for race, results in run_races(arguments, precision, start + arguments.seconds).items():
            checks.append(report(race, results, precision, judged))
    verdict = "All finished, and the results agree" if all(checks) else "SOMETHING FAILED"
    print(f"\n{verdict}, after {time.monotonic() - start:.0f} s.")
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
