"""Correct kernels give the right values on the simulated GPU, and planted bugs are caught."""

import io
import math
import os
import re

import numpy as np
import pytest

if not os.environ.get("CUDA_ON_HOST"):
    pytest.skip("needs tests/cuda_on_host/run", allow_module_level=True)

import cupy
from simulated_gpu import faults, host_compiler

SOURCE = r"""
#define FOR_EACH(i, n) \
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)

extern "C" __global__ void scale(const float* x, float* y, float factor, long long n) {
  FOR_EACH(i, n) y[i] = factor * x[i];
}

extern "C" __global__ void twice4(float* x, long long n) {
  FOR_EACH(i, n) {
    float4 v = ((float4*)x)[i];
    ((float4*)x)[i] = make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w);
  }
}

__device__ float block_sum(float value) {
  __shared__ float partial[4];
  for (int d = 16; d; d >>= 1) value += __shfl_down_sync(0xffffffffu, value, d);
  __syncthreads(); /* reuse */
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads(); /* publish */
  return partial[0] + partial[1] + partial[2] + partial[3];
}

extern "C" __global__ void __launch_bounds__(128)
variance(const float* __restrict__ x, float* total, int width) {
  x += blockIdx.x * width;
  float sum = 0, squares = 0;
  for (int j = threadIdx.x; j < width; j += blockDim.x) sum += x[j];
  float mean = block_sum(sum) / width;
  for (int j = threadIdx.x; j < width; j += blockDim.x) squares += (x[j] - mean) * (x[j] - mean);
  squares = block_sum(squares);
  if (threadIdx.x == 0) atomicAdd(total, squares / width);
}

extern "C" __global__ void gather(float* shares, unsigned* counter, float* total) {
  __shared__ unsigned arrived[1];
  if (threadIdx.x == 1) shares[blockIdx.x] = blockIdx.x;
  __syncthreads(); /* stored */
  if (threadIdx.x == 0) {
    __threadfence(); /* release */
    arrived[0] = atomicInc(counter, 2);
    __threadfence(); /* acquire */
  }
  __syncthreads();
  if (arrived[0] == 2 && threadIdx.x == 2) *total = shares[0] + shares[1] + shares[2];
}

extern "C" __global__ void matmul(const float* a, const float* b, float* c, int m, int n, int k) {
  __shared__ float a_tile[8][8], b_tile[8][8];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 8 + y, column = blockIdx.x * 8 + x;
  float sum = 0;
  for (int start = 0; start < k; start += 8) {
    a_tile[y][x] = row < m && start + x < k ? a[row * k + start + x] : 0;
    b_tile[y][x] = column < n && start + y < k ? b[(start + y) * n + column] : 0;
    __syncthreads(); /* loaded */
    for (int j = 0; j < 8; j++) sum += a_tile[y][j] * b_tile[j][x];
    __syncthreads(); /* consumed */
  }
  if (row < m && column < n) c[row * n + column] = sum;
}
"""


def kernel(name, source=SOURCE):
    return cupy.RawModule(code=source).get_function(name)


def one_kernel(parameters, body):
    return kernel("k", f'extern "C" __global__ void k({parameters}) {{ {body} }}')


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check_scale(source):
    """Its arrays touch each other in one arena, where an overrun is hardest to see."""
    arena = cupy.cuda.alloc(8000)
    x, y = (cupy.ndarray(1000, np.float32, arena + offset) for offset in (0, 4000))
    x.set(random(1000))
    kernel("scale", source)((2,), (128,), (x, y, np.float32(3), 1000))
    np.testing.assert_array_equal(y.get(), 3 * random(1000))


def check_twice4(source):
    x = cupy.asarray(random(44))
    kernel("twice4", source)((1,), (128,), (x, 10))
    np.testing.assert_array_equal(x.get()[:40], 2 * random(44)[:40])


def check_variance(source):
    x, total = random(5, 300), cupy.zeros(1, np.float32)
    kernel("variance", source)((5,), (128,), (cupy.asarray(x), total, np.int32(300)))
    np.testing.assert_allclose(total.get(), x.var(axis=1).sum(), rtol=1e-5)


def check_matmul(source):
    a, b, c = random(11, 19), random(19, 13), cupy.empty((11, 13), np.float32)
    arguments = (cupy.asarray(a), cupy.asarray(b), c, *np.int32([11, 13, 19]))
    kernel("matmul", source)((2, 2), (8, 8), arguments)
    np.testing.assert_allclose(c.get(), a @ b, atol=1e-5)


def check_gather(source):
    counter, total = cupy.zeros(1, np.uint32), cupy.zeros(1, np.float32)
    kernel("gather", source)((3,), (32,), (cupy.empty(3, np.float32), counter, total))
    assert (counter.get(), total.get()) == (0, 3)


@pytest.mark.parametrize(
    "check", [check_scale, check_twice4, check_variance, check_matmul, check_gather]
)
def test_correct_kernel_is_clean(check):
    check(SOURCE)


# For each bug: the check that meets it, the correct text, the faulty text, and the report.
PLANTED_BUGS = {
    "read into the next array": (
        check_scale,
        "i < n;",
        "i <= n;",
        r"scale: out-of-bounds 4-byte read at byte 4000 of argument 0 \(4000 bytes\), "
        r"in thread \(104,0,0\) of block \(1,0,0\)",
    ),
    "write before the start": (check_scale, "y[i] =", "y[i - 1] =", "at byte -4 of argument 1"),
    "wild index": (check_scale, "y[i] =", "y[i + (1LL << 44)] =", "far from every argument"),
    "two threads, one output": (check_scale, "y[i] =", "y[i / 2] =", "race: write"),
    "signed overflow": (check_scale, "x[i];", "x[(int)i * (int)(n * n * n) % n];", "overflow"),
    "division by zero": (check_scale, "y[i] =", "y[n / i % n] =", "division by zero"),
    "misaligned vector": (check_twice4, "((float4*)x)", "((float4*)(x + 1))", "misaligned 16"),
    "misaligned scalar": (check_scale, "* x[i]", "* *(float*)((char*)x + 2)", "misaligned 4"),
    "harmless overrun": (check_matmul, "column < n && start", "start", "out-of-bounds 4-byte read"),
    "small shared array": (check_variance, "partial[4];", "partial[3];", "out-of-bounds"),
    "unwritten shared memory": (check_variance, "% 32 == 0", "== 0", "uninitialised read"),
    "no barrier before reuse": (check_variance, "__syncthreads(); /* reuse */", "", "race"),
    "no barrier after a sum": (check_variance, "__syncthreads(); /* publish */", "", "uninit"),
    "no barrier after loads": (check_matmul, "__syncthreads(); /* loaded */", "", "uninit"),
    "no barrier before loads": (check_matmul, "__syncthreads(); /* consumed */", "", "race"),
    "no barrier before a release": (check_gather, "__syncthreads(); /* stored */", "", "race"),
    "no release": (check_gather, "__threadfence(); /* release */", "", "race"),
    "no acquire": (check_gather, "__threadfence(); /* acquire */", "", "race"),
    "plain add for an atomic": (
        check_variance,
        "atomicAdd(total, squares / width)",
        "*total += squares / width",
        "race: read at byte 0 of argument 1 .* another block",
    ),
    "cleared beside an atomic": (
        check_variance,
        "float sum = 0,",
        "if (!threadIdx.x) *total = 0; float sum = 0,",
        "race: write",
    ),
    "divergent barrier": (
        check_matmul,
        "__syncthreads(); /* loaded */",
        "if (x) __syncthreads(); else __syncthreads();",
        "divergent __syncthreads",
    ),
    "lane misses a shuffle": (check_variance, "value +=", "if (threadIdx.x) value +=", "deadlock"),
    "launch bounds too small": (check_variance, "bounds__(128)", "bounds__(64)", "invalid launch"),
}


@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_planted_bug_is_caught(bug):
    check, correct, planted, report = PLANTED_BUGS[bug]
    assert correct in SOURCE
    with faults.expected() as found:
        check(SOURCE.replace(correct, planted))
    assert len(found) == 1
    assert re.search(report, found[0]), found[0]
    check(SOURCE)  # the fault leaves nothing behind


def test_unwritten_output_is_nan():
    cupy.get_default_memory_pool().free_all_blocks()
    assert np.isnan(cupy.empty(10**6, np.float32).get()).all()


def test_array_passed_twice_is_one_array():
    x = cupy.asarray(random(300))
    kernel("scale")((1,), (128,), (x, x, np.float32(2), 300))
    np.testing.assert_array_equal(x.get(), 2 * random(300))


def test_shifted_view_of_the_input_races():
    x = cupy.zeros(301, np.float32)
    with faults.expected() as found:
        kernel("scale")((1,), (128,), (x[:-1], x[1:], np.float32(2), 300))
        x.get()
    assert "race" in found[0]


@pytest.mark.parametrize("make", [lambda x: x[2:2], lambda x: cupy.empty(0, x.dtype)])
def test_empty_array_may_be_passed_but_not_touched(make):
    x = cupy.zeros(4, np.float32)
    kernel("scale")((1,), (128,), (make(x), x, np.float32(2), 0))
    x.get()
    with faults.expected() as found:
        kernel("scale")((1,), (128,), (make(x), x, np.float32(2), 1))
        x.get()
    assert "out-of-bounds" in found[0]


@pytest.mark.parametrize(
    ("arguments", "report"),
    [
        (lambda x: (x, x, np.float32(2)), "takes 4 arguments, got 3"),
        (lambda x: (x, x, 2.0, 4), "argument 2 must be float32, got float64"),
        (lambda x: (x, x, np.float32(2), np.int32(4)), "argument 3 must be int64, got int32"),
        (lambda x: (x.view(np.int32), x, np.float32(2), 4), "must be float32*, got int32*"),
        (lambda x: (x.data.ptr, x, np.float32(2), 4), "must be float32*, got int64"),
        (lambda x: (x[::2], x, np.float32(2), 2), "argument 0 is not contiguous"),
    ],
)
def test_arguments_are_checked_against_the_signature(arguments, report):
    with faults.expected() as found:
        kernel("scale")((1,), (128,), arguments(cupy.zeros(4, np.float32)))
    assert report in found[0]


@pytest.mark.parametrize(
    ("kind", "suffix", "dtype"), [("float", "f", np.float32), ("double", "", np.float64)]
)
def test_math_functions(kind, suffix, dtype):
    names = ["exp", "log", "tanh", "sqrt", "fabs", "floor", "ceil", "expm1", "log1p", "sin", "cos"]
    cases = {f"{name}{suffix}(x)": getattr(math, name)(1.5) for name in [*names, "erf"]}
    cases |= {
        f"rsqrt{suffix}(x)": 1.5**-0.5,
        f"pow{suffix}(x, 3)": 1.5**3,
        f"fma{suffix}(x, x, x)": 3.75,
        f"fmax{suffix}(x, 2) + fmin{suffix}(x, 2)": 3.5,
        "max(x, (decltype(x))__int_as_float(0x7fffffff)) + min(3, 2)": 3.5,
        "__longlong_as_double(0x4000000000000000LL)": 2,
        "__float_as_int(2.0f) >> 30": 1,
        "__umulhi(0x80000000u, 6u) + 0x80000000u * 2u": 3,
    }
    y = cupy.empty(len(cases), dtype)
    body = "".join(f"y[{i}] = {expression};" for i, expression in enumerate(cases))
    one_kernel(f"{kind}* y, {kind} x", body)((1,), (1,), (y, dtype(1.5)))
    np.testing.assert_allclose(y.get(), list(cases.values()), rtol=4 * np.finfo(dtype).eps)


def test_atomics():
    body = """int t = blockIdx.x * blockDim.x + threadIdx.x;
        atomicAdd(y, 1); atomicMax(y + 1, t); atomicOr(y + 2, 1 << t % 8); atomicExch(y + 3, 7);
        int old = y[4];
        while (atomicCAS(y + 4, old, old + 2) != old) old = y[4];"""
    y = cupy.zeros(5, np.int32)
    one_kernel("int* y", body)((2,), (128,), (y,))
    assert y.get().tolist() == [256, 255, 255, 7, 512]


def test_warp_operations_and_dynamic_shared_memory():
    body = """extern __shared__ int neighbours[];
        int t = threadIdx.x, local[2] = {t, 0};
        neighbours[t] = t;
        __syncwarp();
        y[t] = neighbours[t ^ 1];
        y[64 + t] = __shfl_xor_sync(~0u, local[t / 64], 2);
        y[128 + t] = __popc(__ballot_sync(~0u, t < 40));"""
    y, t = cupy.empty((3, 64), np.int32), np.arange(64)
    one_kernel("int* y", body)((1,), (64,), (y,), shared_mem=256)
    np.testing.assert_array_equal(y.get(), [t ^ 1, t ^ 2, np.where(t < 32, 32, 8)])


def test_templates_macros_and_options():
    source = """template <class T> __global__ void put(T* y) { *y = VALUE; }
        #define DEFINE(name) extern "C" __global__ void name(bool* y) { *y = true; }
        DEFINE(select)"""
    module = cupy.RawModule(code=source, options=("-DVALUE=5",), name_expressions=["put<double>"])
    number, flag = cupy.empty(1), cupy.zeros(1, bool)
    module.get_function("put<double>")((1,), (1,), (number,))
    module.get_function("select")((1,), (1,), (flag,))
    assert (number.get()[0], flag.get()[0]) == (5, True)


def test_error_that_only_nvrtc_sees_is_reported():
    with pytest.raises(cupy.cuda.compiler.CompileException, match="atomicMax"):
        one_kernel("float* y", "atomicMax(y, 1.0f);")


def test_function_that_the_shim_lacks_is_reported():
    with pytest.raises(host_compiler.HostCompileError, match="cyl_bessel_i0f"):
        one_kernel("float* y", "*y = cyl_bessel_i0f(*y);")


def test_unknown_kernel_is_reported():
    with pytest.raises(RuntimeError, match="NOT_FOUND"):
        kernel("absent")


def test_register_counts_can_be_read_from_the_log():
    log = io.StringIO()
    cupy.RawModule(code=SOURCE, options=("--ptxas-options=-v",)).compile(log)
    assert "0 bytes spill stores" in log.getvalue()


def test_kernels_that_cupy_generates_are_refused():
    with pytest.raises(NotImplementedError, match="ufuncs"):
        cupy.zeros(4) + 1
