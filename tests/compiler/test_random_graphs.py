"""Whatever the graph, the compiled plan computes what the reference does."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dragonlite.compiler.memory import nbytes
from dragonlite.core.sizes import Sizes
from tests.support.graphs import MACHINES, cpu_backend, plan_of
from tests.support.random_graphs import RandomGraph

seeds, steps = st.integers(0, 10**6), st.integers(3, 16)
SIZES = [(5, 9), (1, 1), (0, 3), (2, 0), (18, 1), (4, 4)]


@settings(max_examples=60)
@given(seeds, steps, st.sampled_from(MACHINES))
def test_symbolic_sizes_on_every_machine(seed, steps, machine):
    RandomGraph(seed, steps).check(cpu_backend(machine), np.random.default_rng(seed), SIZES)


@settings(max_examples=20)
@given(seeds, steps)
def test_symbolic_sizes(compiled, seed, steps):
    RandomGraph(seed, steps).check(compiled, np.random.default_rng(seed), SIZES[:4])


@settings(max_examples=30)
@given(seeds, steps, st.sampled_from(SIZES))
def test_constant_sizes(compiled, seed, steps, sizes):
    RandomGraph(seed, steps, sizes).check(compiled, np.random.default_rng(seed), [sizes])


@settings(max_examples=25)
@given(seeds, steps)
def test_a_second_part_sees_the_values_of_the_first(backend, seed, steps):
    RandomGraph(seed, steps).check_in_two_parts(backend, np.random.default_rng(seed), SIZES[:3])


@settings(max_examples=100)
@given(seeds, st.sampled_from(SIZES))
def test_live_temporaries_never_overlap(seed, values):
    graph = RandomGraph(seed, 30)
    plan = plan_of(graph.inputs, graph.outputs)
    atoms = (size.as_shifted_atom()[0] for size in graph.symbols)
    sizes = Sizes(dict(zip(atoms, values, strict=True)))
    offsets = plan.arena.offsets(sizes)
    extents = {
        x: range(start, start + sizes(nbytes(x)))
        for start, x in zip(offsets, plan.arena.tensors, strict=False)
    }
    uses = {x: [] for x in extents}
    for time, group in enumerate(plan.groups):
        for x in group.stored + group.reads:
            uses.get(plan.layout[x].base, []).append(time)

    assert all(extent.stop <= offsets[-1] for extent in extents.values())
    for (a, here), (b, there) in itertools.combinations(extents.items(), 2):
        if max(here.start, there.start) < min(here.stop, there.stop):
            assert uses[a][-1] < uses[b][0] or uses[b][-1] < uses[a][0]
