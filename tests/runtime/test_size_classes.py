"""Which sizes earn kernels of their own."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.runtime.job import Job
from tests.support import formulas
from tests.support.graphs import assert_close, normal


@pytest.fixture
def convolve(monkeypatch, rng):
    """Checks a call at a size, and returns the number of compilations so far."""
    compiled, compile_job = [], Job.compile

    def counted(job, *arguments):
        compiled.append(job)
        return compile_job(job, *arguments)

    monkeypatch.setattr(Job, "compile", counted)
    monkeypatch.setenv("DRAGONLITE_CACHE_LIMIT", "0")
    x, w = dg.Tensor("x"), normal(rng, 3, 2, 1, 1)
    call = dg.function([x], ops.conv(x, dg.constant(w)))

    def run(height, width):
        array = normal(rng, 1, 2, height, width)
        assert_close(call(array), formulas.conv(array, w).astype(np.float32))
        return len(compiled)

    return run


def test_a_far_size_that_keeps_coming_is_compiled_once(convolve):
    assert [convolve(n, n) for n in (4, 56, 56, 56, 56, 56, 4, 60, 56)] == [1] * 4 + [2] * 5


def test_near_sizes_and_passing_ones_compile_nothing(convolve):
    assert {convolve(n, n) for n in [*[20, 28] * 5, *range(60, 90)]} == {1}


def test_far_sizes_that_vary_are_compiled_in_the_end(convolve):
    convolve(2, 2)
    counts = [convolve(33 + n // 20, 33 + n % 20) for n in range(260)]
    assert (counts[150], counts[-1]) == (1, 2)
