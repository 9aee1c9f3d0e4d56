"""Time DragonLite against other runtimes on the same nets, weights and batches."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from contenders import CONTENDERS, PRECISIONS, SUBJECT
from peak import peak_flops, step_flops
from timing import describe_machine
from worker import Worker
from workloads import GENERAL, HEADLINE, WORKLOADS

# As a share of the results' range, which in training is the fall in the loss. Rounding can change
# which element a max pool picks, or the sign under a ReLU, and so the later losses.
TRAINING_TOLERANCES = {"float32": 5e-2, "bfloat16": 0.5}
INFERENCE_TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2, "int8": 0.1}
#: The fastest peers: for training, and for inference in each precision.
TRAINING_PEERS = ["torch-nchw", "torch-nhwc"]
INFERENCE_PEERS = {
    "float32": ["onnxruntime", "openvino"],
    "bfloat16": ["openvino"],
    "int8": ["onnxruntime", "openvino"],
}
SETS = {"headline": [*HEADLINE, "gpt-train"], "general": GENERAL}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["headline"], help="names, or sets of them")
    parser.add_argument("--against", nargs="+", choices=[x for x in CONTENDERS if x != SUBJECT])
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help="for all")
    parser.add_argument("--rounds", type=int, default=7, metavar="N", help="default: 7")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures, for chart.py")
    arguments = parser.parse_args()
    arguments.workloads = [x for name in arguments.workloads for x in SETS.get(name, [name])]
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        choices = ", ".join([*SETS, *WORKLOADS])
        parser.error(f"there is no workload {unknown[0]!r}: choose from {choices}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for workload in arguments.workloads:
        if not (peers := peers_for(workload, arguments)):
            parser.error(f"none of those contenders can run {workload}")
        if missing := [name for name in peers if not CONTENDERS[name].available]:
            parser.error(f"{missing[0]} is not installed: see benchmarks/README.md")
    return arguments


def peers_for(workload: str, arguments: argparse.Namespace) -> list[str]:
    trains, precision = WORKLOADS[workload].trains, arguments.precision
    names = arguments.against or (TRAINING_PEERS if trains else INFERENCE_PEERS[precision])
    return [name for name in names if CONTENDERS[name].runs(WORKLOADS[workload], precision)]


def compare(name: str, peers: list[str], rounds: int, precision: str) -> dict[str, Any]:
    """Print one workload's table, and give its figures."""
    workload = replace(WORKLOADS[name], precision=precision)
    workers = [Worker(contender, workload) for contender in (SUBJECT, *peers)]
    for _ in range(rounds):
        for worker in workers:
            worker.run_round()

    subject = workers[0]
    tolerance = (TRAINING_TOLERANCES if workload.trains else INFERENCE_TOLERANCES)[precision]
    agree, ratios = True, {}
    print(f"\n{name:18}{'ms a step':>10}{'ratio':>8}{'peak MB':>9}{'difference':>12}")
    for worker in workers:
        # A machine's speed drifts, so times are compared within each round.
        ratio = ratios[worker.name] = float(np.median(np.divide(worker.rounds, subject.rounds)))
        difference = np.abs(worker.results - subject.results).max() / np.ptp(subject.results)
        agree &= bool(difference <= tolerance)
        figures = f"{median(worker.rounds) * 1e3:10.3f}{ratio:8.2f}{worker.close():9.0f}"
        print(f"  {worker.name:16}{figures}{difference:12.0e}")
    fastest = min(peers, key=ratios.__getitem__)
    verdict = "the results agree" if agree else "THE RESULTS DISAGREE"
    print(f"  {SUBJECT} is {ratios[fastest]:.2f} times as fast as {fastest}; {verdict}", flush=True)
    seconds = median(subject.rounds)
    return {"agree": agree, "ratios": ratios, "seconds": seconds, "precision": precision}


def main() -> int:
    arguments = parse_arguments()
    peers = {name: peers_for(name, arguments) for name in arguments.workloads}
    field = [SUBJECT, *(peer for names in peers.values() for peer in names)]
    print(describe_machine(filter(None, (CONTENDERS[name].package for name in field))))
    results = {
        name: compare(name, peers[name], arguments.rounds, arguments.precision) for name in peers
    }
    if arguments.json:
        print(f"\nThe machine's peak is {(peak := peak_flops()) / 1e9:.0f} GFLOP/s")
        for name, result in results.items():
            result["share"] = step_flops(WORKLOADS[name]) / result["seconds"] / peak
        arguments.json.write_text(json.dumps(results))
    return 0 if all(result["agree"] for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
