// What the scheduler and the checker know of each other.
#pragma once
#include "interface.h"

namespace sim {

constexpr int WARP_SIZE = 32;
constexpr int MAX_THREADS = 1024;
constexpr int MAX_PARAMETERS = 1024;

// Who made an access, and when. Phases are numbered through the life of the process: a new one
// begins with each block and after each __syncthreads. So old stamps never need clearing.
struct Stamp {
  u64 thread : 10;
  u64 warp_phase : 14;  // how often its warp had passed __syncwarp
  u64 phase : 40;
};

// Kept by the scheduler.
inline Stamp now;
inline u64 launch_phase, block_phase;  // the first phase of each
inline const char* stack_top;          // of the running thread

// Ends the launch with a message.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

// Copies the arrays into checked memory, and fills `values` with what to pass to the kernel.
void load_arguments(const KernelInfo& kernel, const Argument* arguments, const LaunchShape& shape,
                    const void** values);
// Copies back the arrays that the kernel wrote.
void store_arguments();

}  // namespace sim
