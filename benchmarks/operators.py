"""Race single operators against PyTorch, forward and backward, and against the machine's limit."""

from __future__ import annotations

import argparse
import functools
import math
import re
import sys
import time
from collections.abc import Callable, Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
import operator_cases
import torch
from operator_cases import Case, Indices
from peak import peak_flops
from timing import describe_machine

import dragonlite as dg
from dragonlite.compiler.lowered import channels_last
from dragonlite.core.constants import Constants
from dragonlite.core.sizes import example, symbol
from dragonlite.core.storage import Storage
from dragonlite.graph.gradient import backpropagate
from dragonlite.graph.op import Contraction
from dragonlite.graph.scopes import Device
from dragonlite.graph.walk import ancestors, leaves
from dragonlite.ops.attention import AttentionPass
from dragonlite.runtime.devices import backend_for
from dragonlite.runtime.job import Job, Part

FLOOR = 0.8
GREATEST_DIFFERENCE = 2e-3
ROUNDS, ROUND_SECONDS = 2, 0.02
# After this long, the other side's threads have stopped spinning.
PAUSE_SECONDS = 0.004


class Pass(NamedTuple):
    run: Callable[[], object]
    #: The last run's results, as NCHW arrays.
    results: Callable[[], list[np.ndarray]]
    flops: int = 0


def draw(case: Case) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [
        random.integers(x.limit, size=x.shape)
        if isinstance(x, Indices)
        else random.standard_normal(x, np.float32)
        for x in (*case.inputs, *case.weights)
    ]


def seed_for(shape: Sequence[int]) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def contractions(roots: Sequence[dg.Tensor]) -> int:
    return sum(
        example(x.op.flops(x))
        for x in ancestors(roots)
        if isinstance(x.op, Contraction | AttentionPass)
    )


def ours(case: Case, arrays: list[np.ndarray], last: bool) -> list[Pass]:
    """As inside a net: nothing is copied in or out, and only channels and weights are constants."""
    cpu, count = backend_for(Device("cpu")), len(case.inputs)
    order = channels_last(arrays[0].ndim) if last else None
    back = tuple(np.argsort(order)) if last else None

    def stored(x):
        return x.transpose(order) if last else x

    def seen(x):
        return x.transpose(back) if last else x

    varying = functools.cache(lambda n: n if n == 1 and count > 1 else symbol("size", n))

    def leaf(array: np.ndarray) -> dg.Tensor:
        sizes = [n if axis == 1 else varying(n) for axis, n in enumerate(array.shape)]
        return dg.Tensor.leaf(tuple(sizes[a] for a in order or range(array.ndim)), array.dtype)

    inputs = list(map(leaf, arrays[:count]))
    weights = [dg.Tensor.leaf(x.shape, x.dtype) for x in arrays[count:]]
    sources = [Storage.of(stored(x)) for x in arrays[:count]]
    values = list(map(Storage.of, arrays[count:]))
    y = stored(case.ours(*map(seen, inputs), *weights))
    state = leaves([y], {*inputs, *weights})
    inputs, sources = inputs + state, sources + [x.storage for x in state]

    result, constants = Storage((), y.dtype), Constants().current(values)
    alone = Job(Part(inputs, [y]), constants=weights).executable()
    forward = functools.partial(alone, cpu, sources, [result], constants)
    passes = [Pass(forward, lambda: [seen(result.read())], contractions([y]))]
    if not case.differentiable:
        return passes

    dy, wrt = dg.Tensor.leaf(y.shape, y.dtype), [x for x in inputs[:count] if x.dtype == y.dtype]
    gradients = backpropagate({y: dy}, wrt + weights)
    both = Job(Part([*inputs, *weights, dy], [y, *gradients])).executable()
    forward()
    seed = Storage.of(stored(seed_for(seen(result.read()).shape)))
    found = [Storage() for _ in gradients]

    def results() -> list[np.ndarray]:
        return [seen(x.read()) if i < len(wrt) else x.read() for i, x in enumerate(found)]

    train = functools.partial(both, cpu, [*sources, *values, seed], [Storage(), *found])
    return [*passes, Pass(train, results, contractions([y, *gradients]))]


def theirs(case: Case, arrays: list[np.ndarray], last: bool) -> list[Pass]:
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d} if last else {}

    def tensor(array: np.ndarray) -> torch.Tensor:
        layout = layouts.get(array.ndim, torch.contiguous_format)
        return torch.tensor(array).to(memory_format=layout)

    plain = list(map(tensor, arrays))
    forward = functools.partial(case.theirs, *plain)
    passes = [Pass(forward, lambda: [forward().numpy()])]
    if not case.differentiable:
        return passes
    tracked = [x.detach().requires_grad_(x.is_floating_point()) for x in plain]
    seed, wrt = tensor(seed_for(forward().shape)), [x for x in tracked if x.requires_grad]

    def train() -> list[torch.Tensor]:
        gradients = torch.autograd.grad(case.theirs(*tracked), wrt, seed)
        # A sum's gradient is a view that repeats the seed. Whoever uses it pays for the elements.
        return [x.contiguous() if 0 in x.stride() else x for x in gradients]

    return [*passes, Pass(train, lambda: [x.numpy() for x in train()])]


def seconds_for(run: Callable[[], object]) -> float:
    time.sleep(PAUSE_SECONDS)
    times, end = [], time.perf_counter() + ROUND_SECONDS
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def race(runs: Sequence[Callable[[], object]]) -> list[float]:
    """They take turns, and each one's best round counts."""
    return list(map(min, zip(*([*map(seconds_for, runs)] for _ in range(ROUNDS)), strict=True)))


@functools.cache
def bandwidth(log_bytes: int) -> float:
    """Bytes a second, read and written, of a copy that touches so many. Small ones stay cached."""
    source = torch.ones(2**log_bytes // 8)
    return 2**log_bytes / race([functools.partial(torch.empty_like(source).copy_, source)])[0]


def difference(found: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> float:
    pairs = zip(found, wanted, strict=True)
    return max(np.abs(a - b).mean() / max(np.abs(b).mean(), 1e-3) for a, b in pairs)


def measure(case: Case, peak: float) -> dict[str, tuple[float, bool]]:
    """Print a line for each pass, and give its ratio and whether the results agree."""
    arrays, layouts = draw(case), (False, True) if case.images else (False,)
    with dg.Workspace().as_default():
        contenders = [side(case, arrays, last) for side in (ours, theirs) for last in layouts]
    verdicts = {}
    for name, *passes in zip(("forward", "both"), *contenders, strict=False):
        times, wanted = race([x.run for x in passes]), passes[-1].results()
        mine, other = times[: len(layouts)], times[len(layouts) :]
        gap = max(difference(x.results(), wanted) for x in passes[: len(layouts)])
        moved = sum(x.nbytes for x in (*arrays, *wanted))
        limit = max(passes[0].flops / peak, moved / bandwidth(round(math.log2(moved))))
        ratio, agrees = min(other) / min(mine), gap < GREATEST_DIFFERENCE
        remark = "  DISAGREES" * (not agrees) + "  SLOW" * (ratio < FLOOR)
        figures = f"{min(mine) * 1e3:9.3f}{limit / min(mine):7.0%}{ratio:8.2f}"
        print(f"{case.name:68}{name:9}{figures}{other[0] / mine[0]:8.2f}{remark}", flush=True)
        verdicts[f"{case.name}, {name}"] = ratio, agrees
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only cases whose names match it")
    parser.add_argument("--random", type=int, default=56, metavar="N", help="default: 56")
    parser.add_argument("--seed", type=int, help="only random cases, from this seed")
    arguments = parser.parse_args()
    cases = operator_cases.everyday() if arguments.seed is None else []
    cases += operator_cases.drawn(arguments.seed or 0, arguments.random)
    if not (cases := [case for case in cases if re.search(arguments.pattern, case.name)]):
        parser.error(f"no case matches {arguments.pattern!r}")

    peak, verdicts = peak_flops(), {}
    print(describe_machine(["dragonlite", "torch"]), f"; {peak / 1e9:.0f} GFLOP/s", sep="")
    print(f"\n{'':77}{'ms':>9}{'limit':>7}{'ratio':>8}{'NCHW':>8}")
    for case in cases:
        verdicts |= measure(case, peak)
    ratios = {name: ratio for name, (ratio, _) in verdicts.items()}
    slow, worst = sum(x < FLOOR for x in ratios.values()), min(ratios, key=ratios.__getitem__)
    print(f"\n{len(ratios)} passes: geometric mean {geometric_mean(ratios.values()):.2f}, ", end="")
    print(f"{slow} under {FLOOR}; the least is {ratios[worst]:.2f}, for {worst}")
    return int(slow > 0 or not all(agrees for _, agrees in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
