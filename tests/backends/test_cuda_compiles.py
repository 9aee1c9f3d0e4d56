"""NVRTC compiles our kernels for three generations of GPU, and none spills its registers.

This is a sample. With DRAGONLITE_TEST_KERNELS=all, it is the operator table and the benchmark nets.
"""

import hashlib
import os
import re
from pathlib import Path

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite import ops
from dragonlite.backends.cuda import exchange, skeletons
from dragonlite.backends.cuda.gpu import COMPILE_OPTIONS, Gpu
from dragonlite.backends.cuda.kernels import trace_kernels
from dragonlite.backends.cuda.libraries import plain
from dragonlite.backends.cuda.lowering import GpuTarget
from dragonlite.backends.cuda.printer import KERNEL_NAME, print_kernel
from dragonlite.backends.cuda.program import CudaProgram
from dragonlite.core.dtypes import FLOAT32, FLOAT64
from dragonlite.core.narrow import HALVES
from dragonlite.core.sizes import symbol
from dragonlite.graph.checks import NO_FAULT
from dragonlite.graph.scopes import Device
from dragonlite.runtime.devices import backend_for
from tests.ops import test_operator_table as table
from tests.support.graphs import REFERENCE, leaf, plan_of

pytestmark = pytest.mark.gpu

EVERYTHING = os.environ.get("DRAGONLITE_TEST_KERNELS") == "all"
ARCHITECTURES = ("sm_75", "sm_90", "sm_100")
SPILLS = re.compile(r"properties for (\w+)\n.* (\d+) bytes spill stores, (\d+) bytes spill loads")

PLANTED_SPILL = """
extern "C" __global__ void __launch_bounds__(1024) greedy(float* x, int n) {
  float kept[96];
  #pragma unroll
  for (int i = 0; i < 96; i++) kept[i] = x[i * n];
  for (int turn = 0; turn < n; turn++) {
    #pragma unroll
    for (int i = 0; i < 96; i++) kept[i] = kept[i] * kept[(i + 1) % 96] + x[turn];
  }
  #pragma unroll
  for (int i = 0; i < 96; i++) x[i * n] = kept[i];
}
"""

_checked = set()


def spilling(source, architecture):
    """The functions that spill, with the bytes that they store. The options are CuPy's."""
    from cupy.cuda import nvrtc

    if nvrtc.getVersion() < (13, 0):
        pytest.skip("the check is written for NVRTC 13")
    options = ["--std=c++17", "-ftz=true", *COMPILE_OPTIONS, f"-arch={architecture}"]
    options += ["--ptxas-options=-v", "--no-cache"]
    program = nvrtc.createProgram(source, "kernels.cu", (), ())
    try:
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        reports = SPILLS.findall(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)
    assert len(reports) >= source.count("__global__") > 0
    return {name: int(stores) for name, stores, loads in reports if int(stores) or int(loads)}


def assert_no_spills(texts):
    assert texts
    named = {"k" + hashlib.sha256(text.encode()).hexdigest()[:12]: text for text in texts}
    new = {name: text for name, text in named.items() if name not in _checked}
    source = "".join(text.replace(KERNEL_NAME, name) for name, text in new.items())
    for architecture in ARCHITECTURES if new else ():
        found = spilling(source, architecture)
        assert not found, f"on {architecture}: {found}\n{new.get(next(iter(found)))}"
    _checked.update(new)


@pytest.fixture
def sources(monkeypatch):
    """What the GPU is asked to compile. It loads nothing, and its programs do nothing."""
    texts = []

    def run(inputs, outputs, taken):
        if outputs[-1].nbytes == 4:  # a net with labels reports the worst one last
            outputs[-1].host(write=True).view(np.float32)[0] = NO_FAULT

    monkeypatch.setattr(Gpu, "load", lambda self, new: texts.extend(new) or [None] * len(new))
    monkeypatch.setattr(CudaProgram, "bind", lambda self, sizes: run)
    return texts


@pytest.fixture
def workloads(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from gpu_race import RACES
    from workloads import WORKLOADS, Workload

    nets = {name: x for name, x in WORKLOADS.items() if isinstance(x, Workload)}
    return nets | {name: workload for name, (workload, _) in RACES.items()}


def test_a_product_is_rounded_before_it_is_subtracted():
    """Else a scaled softmax of a masked row is NaN. The simulated GPU never fuses, so ask NVRTC."""
    from cupy.cuda import nvrtc

    def assembly(*options):
        source = "__global__ void k(float* x) { x[0] = x[1] * 0.3f - x[2]; }"
        program = nvrtc.createProgram(source, "k.cu", (), ())
        nvrtc.compileProgram(program, list(options))
        return nvrtc.getPTX(program)

    assert b"mul.rn" not in assembly()  # only with its rounding stated is it left unfused
    assert b"mul.rn" in assembly(*COMPILE_OPTIONS)


@pytest.mark.skipif(not EVERYTHING, reason="not in the sample")
@pytest.mark.parametrize("options", [{}, {"causal": True, "dropout": 0.1}], ids=["plain", "masked"])
def test_attention(options):
    q = leaf(None, 8, symbol("length", 512), 64)
    mask = leaf(1, 1, q.shape[2], q.shape[2]) if options else None
    attended = ops.attention(q, q * 2, q * 3, mask, **options)
    given = [q] if mask is None else [q, mask]
    plan = plan_of(given, [attended, dg.grad(attended * attended, q)], GpuTarget(132))
    assert_no_spills([print_kernel(x) for group in plan.groups for x in trace_kernels(plan, group)])


def test_a_planted_spill_is_caught():
    assert list(spilling(PLANTED_SPILL, "sm_90")) == ["greedy"]


@pytest.mark.parametrize("name", table.CASES if EVERYTHING else ["softmax_cross_entropy"])
@pytest.mark.parametrize("vectors", [False, True] if EVERYTHING else [True])
def test_the_operator_table(name, vectors, sources, monkeypatch, rng):
    monkeypatch.setattr(skeletons, "LEAST_FOR_VECTORS", 0 if vectors else 2**62)
    backend = backend_for(Device("gpu"))
    compile_for_gpu = backend.compile
    # An operator that runs in Python needs real values.
    monkeypatch.setattr(backend, "compile", lambda t: compile_for_gpu(t) and REFERENCE.compile(t))
    table.check_kernels(backend, table.CASES[name], "float32", 1, rng, 1e-4)
    if sources:
        assert_no_spills(sources)


@pytest.mark.parametrize(
    "precision", ["float32", "tf32", "bfloat16", "float16"] if EVERYTHING else ["float16"]
)
def test_the_benchmark_nets(precision, sources, workloads):
    races = ["lenet", "cifar", "lstm", "resnet50"]
    for name in (workloads if precision == "float32" else races) if EVERYTHING else ["lenet"]:
        workload = workloads[name]
        with dg.device_scope("gpu"), dg.precision_scope(precision):
            if workload.trains:
                caffe.get_solver(workload.solver).step(1)
            else:
                caffe.Net(workload.prototxt, caffe.TEST).forward()
        assert_no_spills(sources)
        sources.clear()


@pytest.mark.skipif(not EVERYTHING, reason="not in the sample")
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, *HALVES.values()], ids=str)
def test_the_kernels_that_are_written_in_c(dtype):
    for source in (plain.source(dtype), exchange.gather_source(4, dtype, dtype)):
        for architecture in ARCHITECTURES:
            assert not spilling(source, architecture)


@pytest.mark.skipif(not EVERYTHING, reason="not in the sample")
@pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)
def test_strided_copies(dtype):
    assert_no_spills([exchange.gather_source(5, np.dtype("int64"), dtype)])
