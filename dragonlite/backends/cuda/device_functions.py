"""The CUDA C functions that printed kernels call."""

from __future__ import annotations

from dragonlite.backends.cuda.bundle import BLOCK_THREADS
from dragonlite.core.narrow import BFLOAT16, FLOAT16

# Dividing 64-bit numbers takes several times as long, and few tensors need it.
_DIVISION = """\
__device__ __forceinline__ long long index_div(long long a, long long b) {
  return (a | b) >> 32 ? a / b : (long long)((unsigned)a / (unsigned)b);
}
__device__ __forceinline__ long long index_rem(long long a, long long b) {
  return a - index_div(a, b) * b;
}"""
_EXCHANGE = f"""\
template <class T> __device__ __forceinline__ T between_warps(T mine, int distance) {{
  __shared__ T offered[{BLOCK_THREADS}];
  offered[threadIdx.x] = mine;
  __syncthreads();
  T theirs = offered[threadIdx.x ^ distance];
  __syncthreads();
  return theirs;
}}"""
# The fences order the block's stores before the count, and the last block's loads after it. The
# counter wraps round to 0, ready for the next launch.
_ARRIVAL = """\
__device__ __forceinline__ bool last_to_arrive(unsigned* counter, long long blocks) {
  __shared__ int arrived[1];
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    arrived[0] = atomicInc(counter, (unsigned)(blocks - 1));
    __threadfence();
  }
  __syncthreads();
  return arrived[0] == blocks - 1;
}"""
#: For each float of 16 bits, the functions that convert to its bits and from them.
CONVERSIONS = {
    BFLOAT16: """\
__device__ __forceinline__ unsigned short to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
__device__ __forceinline__ float from_bfloat16(unsigned short bits) {
  return __uint_as_float((unsigned)bits << 16);
}""",
    FLOAT16: """\
__device__ __forceinline__ unsigned short to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
__device__ __forceinline__ float from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}""",
}
#: By a word in their calls.
_SOURCES = {"index_": _DIVISION, "between_warps": _EXCHANGE, "last_to_arrive": _ARRIVAL}
_SOURCES |= {f"_{dtype}": source for dtype, source in CONVERSIONS.items()}


def functions_called_in(text: str) -> str:
    """Their definitions. Kernels are compiled together, so each has an include guard."""
    return "".join(
        f"#ifndef HAS_{name}\n#define HAS_{name}\n{source}\n#endif\n"
        for name, source in _SOURCES.items()
        if name in text
    )
