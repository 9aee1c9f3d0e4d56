// What kernels, the runtime and launch.py have in common.
#pragma once

#define SIM_PUBLIC extern "C" __attribute__((visibility("default")))

typedef decltype(sizeof 0) size_t;

struct uint3 {
  unsigned x, y, z;
};

namespace sim {

using u64 = unsigned long long;
using Function = void (*)();

struct Parameter {
  bool is_pointer;
  char kind;  // NumPy's letter for the type, or for the type pointed to
  unsigned size;
};

struct KernelInfo {
  size_t parameter_count;
  const Parameter* parameters;
  Function function;
  void (*invoke)(Function function, const void* const* values);
  const char* image_begin;  // the library that holds the kernel and its constants
  const char* image_end;
  bool needs_fibers;  // set by the first launch that reaches a barrier or warp operation
};

struct Argument {
  const void* value;
  size_t extent;  // for a pointer, the bytes that may be accessed through it
};

struct LaunchShape {
  uint3 grid, block;
  unsigned dynamic_shared_bytes;
};

}  // namespace sim

SIM_PUBLIC void sim_barrier(int line);
SIM_PUBLIC void sim_sync_warp(unsigned mask);
SIM_PUBLIC sim::u64 sim_shuffle(unsigned mask, sim::u64 value, int source_lane);
SIM_PUBLIC unsigned sim_ballot(unsigned mask, int predicate);
SIM_PUBLIC int sim_lane();
SIM_PUBLIC void* sim_shared(const char* name, const void* identity, size_t size, size_t item_size);
SIM_PUBLIC void* sim_dynamic_shared(const char* name);
SIM_PUBLIC void sim_check_atomic(const void* address, size_t size);
SIM_PUBLIC void sim_fence();
SIM_PUBLIC void sim_check_alignment(const void* address, size_t size);
SIM_PUBLIC void sim_trap();
