// CUDA's keywords, thread indices, barriers, shuffles and atomics, for g++.
// No system header is included: each would cost more than compiling a module.
#pragma once
#include "interface.h"

#define __CUDA_ARCH__ 900
#define __CUDACC__ 1
#define __CUDACC_RTC__ 1

#define __global__
#define __device__
#define __host__
#define __constant__
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

#define SIM_UNCHECKED __attribute__((no_sanitize("thread", "undefined")))

// g++ does not instrument reads of a constant.
SIM_PUBLIC const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

extern "C" int printf(const char*, ...);
inline void __trap() { sim_trap(); }

// host_compiler.py rewrites __shared__ declarations into these.
#define SIM_SHARED(T, name, ...)     \
  static char sim_identity_##name;   \
  auto& name = *(T(*) __VA_ARGS__)sim_shared(#name, &sim_identity_##name, \
                                             sizeof(T __VA_ARGS__), sizeof(T))
#define SIM_DYNAMIC_SHARED(T, name, ...) T* const name = (T*)sim_dynamic_shared(#name)

#define __syncthreads() sim_barrier(__LINE__)
inline void __threadfence() { sim_fence(); }
inline void __syncwarp(unsigned mask = ~0u) { sim_sync_warp(mask); }

namespace sim {

template <class T> struct Identity {
  using type = T;
};
template <class T> using Same = typename Identity<T>::type;  // keeps T from being deduced here

template <class T> SIM_UNCHECKED T shuffle(unsigned mask, T value, int source_lane) {
  union {
    u64 bits;
    T value;
  } both = {0};
  both.value = value;
  both.bits = sim_shuffle(mask, both.bits, source_lane);
  return both.value;
}

}  // namespace sim

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return sim::shuffle(mask, value, (sim_lane() & -width) | (source & (width - 1)));
}
template <class T> T __shfl_down_sync(unsigned mask, T value, int delta, int width = warpSize) {
  int lane = sim_lane();
  return sim::shuffle(mask, value, lane % width + delta < width ? lane + delta : lane);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, int delta, int width = warpSize) {
  int lane = sim_lane();
  return sim::shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
  int lane = sim_lane();
  return sim::shuffle(mask, value, (lane ^ bits) / width <= lane / width ? lane ^ bits : lane);
}
inline unsigned __ballot_sync(unsigned mask, int predicate) { return sim_ballot(mask, predicate); }
inline int __any_sync(unsigned mask, int predicate) { return sim_ballot(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return sim_ballot(mask, !predicate) == 0; }

// Only one thread runs at a time, so plain code is atomic.
#define SIM_ATOMIC(name, updated)                                             \
  template <class T> SIM_UNCHECKED T name(T* address, sim::Same<T> value) {   \
    sim_check_atomic(address, sizeof(T));                                     \
    T old = *address;                                                         \
    *address = updated;                                                       \
    return old;                                                               \
  }
SIM_ATOMIC(atomicAdd, old + value)
SIM_ATOMIC(atomicSub, old - value)
SIM_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
SIM_ATOMIC(atomicExch, value)
SIM_ATOMIC(atomicMin, value < old ? value : old)
SIM_ATOMIC(atomicMax, value > old ? value : old)
SIM_ATOMIC(atomicAnd, old & value)
SIM_ATOMIC(atomicOr, old | value)
SIM_ATOMIC(atomicXor, old ^ value)

template <class T>
SIM_UNCHECKED T atomicCAS(T* address, sim::Same<T> expected, sim::Same<T> value) {
  sim_check_atomic(address, sizeof(T));
  T old = *address;
  if (old == expected) *address = value;
  return old;
}

template <class T> T __ldg(const T* address) { return *address; }
