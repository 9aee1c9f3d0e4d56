"""Time DragonLite against other runtimes on the same nets, weights and batches."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from statistics import median

import numpy as np
from contenders import CONTENDERS, SUBJECT
from timing import describe_machine
from worker import Worker
from workloads import WORKLOADS

# As a share of the results' range, which in training is the fall in the loss. Rounding can change
# which element a max pool picks, and so the later losses.
TRAINING_TOLERANCE, INFERENCE_TOLERANCE = 1e-2, 1e-4


def parse_arguments() -> argparse.Namespace:
    peers = [name for name in CONTENDERS if name != SUBJECT]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--against", nargs="+", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=7, metavar="N", help="default: 7")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in arguments.against:
        if importlib.util.find_spec(package := CONTENDERS[name].package) is None:
            parser.error(f"{name} is not installed: run `pip install {package}`")
    return arguments


def compare(name: str, peers: list[str], rounds: int) -> bool:
    """Print one workload's table, and say whether the contenders' results agree."""
    workload = WORKLOADS[name]
    workers = [Worker(contender, workload) for contender in (SUBJECT, *peers)]
    for _ in range(rounds):
        for worker in workers:
            worker.run_round()
    for worker in workers:
        worker.close()

    subject = workers[0]
    tolerance = TRAINING_TOLERANCE if workload.trains else INFERENCE_TOLERANCE
    agree, ratios = True, {}
    print(f"\n{name:16}{'ms a step':>10}{'ratio':>8}{'difference':>12}")
    for worker in workers:
        # A machine's speed drifts, so times are compared within each round.
        ratio = ratios[worker.name] = float(np.median(np.divide(worker.rounds, subject.rounds)))
        difference = np.abs(worker.results - subject.results).max() / np.ptp(subject.results)
        agree &= bool(difference <= tolerance)
        print(
            f"  {worker.name:14}{median(worker.rounds) * 1e3:10.2f}{ratio:8.2f}{difference:12.0e}"
        )
    fastest = min(peers, key=ratios.__getitem__)
    verdict = "the results agree" if agree else "THE RESULTS DISAGREE"
    print(f"  {SUBJECT} is {ratios[fastest]:.2f} times as fast as {fastest}; {verdict}")
    return agree


def main() -> int:
    arguments = parse_arguments()
    print(describe_machine(CONTENDERS[name].package for name in (SUBJECT, *arguments.against)))
    names = arguments.workloads or WORKLOADS
    agreements = [compare(name, arguments.against, arguments.rounds) for name in names]
    return 0 if all(agreements) else 1


if __name__ == "__main__":
    sys.exit(main())
