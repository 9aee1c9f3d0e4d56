"""The GPU's tiled attention against the reference, and cuDNN's behind its trial."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dragonlite as dg
from dragonlite import ops
from dragonlite.backends.cuda.libraries import choice
from dragonlite.backends.cuda.libraries.problems import PlainAttention, Routine
from dragonlite.backends.cuda.lowering import GpuTarget
from dragonlite.core.narrow import BFLOAT16
from dragonlite.core.sizes import Sizes, symbol
from dragonlite.errors import FallbackWarning
from tests.ops.test_attention import BY_HAND, MASKS, passes, shapes
from tests.support.graphs import Graph, leaf, plan_of


@pytest.mark.gpu
@settings(max_examples=4)
@given(
    sizes=st.tuples(*[st.sampled_from([9, 64, 70])] * 2, *[st.sampled_from([1, 8, 21])] * 2),
    mask=st.sampled_from(list(MASKS.values())),
    options=st.fixed_dictionaries({"causal": st.booleans(), "dropout": st.sampled_from([0, 0.3])}),
    symbolic=st.booleans(),
)
@example(sizes=(66, 130, 3, 66), mask=MASKS["pairs"], options={"causal": True}, symbolic=False)
@example(sizes=(130, 66, 66, 2), mask=MASKS["bias"], options={"dropout": 0.3}, symbolic=True)
@example(sizes=(12, 0, 4, 4), mask=None, options={}, symbolic=True)
def test_any_attention(cuda, sizes, mask, options, symbolic):
    dims = [symbol("length", 100) if symbolic and n < 2 else x for n, x in enumerate(sizes)]
    inputs, outputs, arrays = passes(lambda *x: ops.attention(*x, **options), dims, mask, sizes)
    Graph(inputs, outputs).check(cuda, *arrays, tolerance=3e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["added", "flipped"])
def test_attention_by_hand(cuda, name):
    mask, build = BY_HAND[name]
    inputs, outputs, arrays = passes(build, (20, 30, 8, 5), MASKS[mask], (20, 30, 8, 5))
    Graph(inputs, outputs).check(cuda, *arrays, tolerance=3e-5)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("build", [ops.attention, BY_HAND["plain"][1]], ids=["operator", "by hand"])
def test_memory_is_linear_in_the_length(build, precision):
    def arena(length):
        inputs = [leaf(*shape) for shape in shapes(length, length, 16, 16)]
        with dg.precision_scope(precision):
            gradients = dg.grad(build(*inputs) ** 2, inputs)
        return plan_of(inputs, gradients, GpuTarget(132)).arena.offsets(Sizes({}))[-1]

    assert arena(4096) <= 4.1 * arena(1024)


class StandIn:
    """A cuDNN whose attention is the plain kernel, perhaps with its keys and values mixed up."""

    version = 0

    def __init__(self, libraries, order):
        self._libraries, self._order = libraries, order

    def routines(self, problem, settings):
        plain = self._libraries.plain(problem.dtype).routine(problem)
        yield Routine("cuDNN", lambda given, room: plain.run([given[n] for n in self._order], room))


def check_in_16_bits(cuda, precision):
    with dg.precision_scope(precision):
        inputs, outputs, arrays = passes(ops.attention, (12, 20, 8, 8), None, (12, 20, 8, 8))
    Graph(inputs, outputs).check(cuda, *arrays, tolerance=0.02 if precision == "bfloat16" else 3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_in_16_bits_with_whatever_cudnn_offers(cuda, precision):
    check_in_16_bits(cuda, precision)


@pytest.mark.gpu
def test_cudnns_attention_is_used_only_if_it_passes_the_trial(cuda, monkeypatch):
    def chosen(order):
        libraries = choice.Libraries(cuda.gpu)
        monkeypatch.setattr(cuda, "libraries", libraries)
        monkeypatch.setattr(libraries, "cudnn", lambda settings: StandIn(libraries, order))
        check_in_16_bits(cuda, "bfloat16")
        return libraries.chosen

    assert chosen([0, 1, 2, 3]) == {"cuDNN's attention": 1}
    monkeypatch.setenv("DRAGONLITE_STRICT", "0")
    with pytest.warns(FallbackWarning, match="the bfloat16 attention of"):
        assert not chosen([0, 2, 1, 3])


@pytest.mark.gpu
def test_cudnn_accepts_the_description_of_an_attention(cuda):
    with cuda.gpu.ahead():
        if (cudnn := cuda.libraries.cudnn(dg.gpu.configure())) is None:
            pytest.skip("cuDNN is off; on the simulated GPU, set CUDA_ON_HOST_CUDNN=1")
        assert cudnn._planner.graph(PlainAttention(BFLOAT16, 2, 4, 128, 256, 64, 64)).pointer
