"""Show how a training step grows with the batch and the depth, and that it allocates nothing."""

from __future__ import annotations

import tracemalloc
from functools import partial

import nets
from contenders.pycaffe import build
from timing import describe_machine, time_round
from worker import Worker
from workloads import Workload

ROUNDS = 5


def resnet(blocks: int, batch: int) -> Workload:
    net = partial(nets.resnet, depths=(blocks,) * 3, bottleneck=False)
    return Workload(net, (batch, 3, 112, 112), trains=True)


def main() -> None:
    print(describe_machine(["dragonlite"]))
    cases = {"base": resnet(2, 8), "10 x batch": resnet(2, 80), "10 x depth": resnet(20, 8)}
    workers = {name: Worker("dragonlite", workload) for name, workload in cases.items()}
    for _ in range(ROUNDS):
        for worker in workers.values():
            worker.run_round()
    print(f"{'':14}{'ms a step':>10}{'peak MB':>9}")
    for name, worker in workers.items():
        print(f"  {name:12}{min(worker.rounds) * 1e3:10.1f}{worker.close():9.0f}")

    step, batches = build(cases["base"]), cases["base"].batches()
    for batch in batches:
        step(batch)
    tracemalloc.start()  # it sees NumPy's arrays too
    time_round(step, batches)
    most = tracemalloc.get_traced_memory()[1]
    print(f"Steady steps hold at most {most / 1024:.0f} KB of new memory")


if __name__ == "__main__":
    main()
