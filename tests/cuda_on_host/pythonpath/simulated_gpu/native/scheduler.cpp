// Runs one launch, a block at a time.
//
// Threads run one after another as plain calls. If one has to wait for others, the launch starts
// again with a fiber for each thread, which is safe because it works on copies of its arrays.
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "runtime.h"

SIM_PUBLIC uint3 threadIdx, blockIdx, blockDim, gridDim;
uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace sim {
namespace {

constexpr size_t STACK_BYTES = 256 << 10;
constexpr size_t GUARD_BYTES = 64 << 10;
constexpr u64 UNDEFINED_BITS = ~0ull;  // NaN or -1

using Context = void* [5];  // for __builtin_setjmp, which unlike swapcontext makes no system call

enum State { READY, AT_BARRIER, AT_WARP_OPERATION, FINISHED };
enum WarpOperation { SHUFFLE, BALLOT, SYNC };

struct Fiber {
  Context context;
  char* stack;
  State state;
  const void* site;  // where it waits
  int line;
  WarpOperation operation;
  unsigned mask;
  int source_lane;
  u64 offered, received;
};

Fiber fibers[MAX_THREADS];
uint3 thread_indices[MAX_THREADS];
unsigned warp_phases[MAX_THREADS / WARP_SIZE];
int started_fibers, thread_count;
Context scheduler, launch_exit;
KernelInfo* kernel;
const void* values[MAX_PARAMETERS];
char message[512];

[[noreturn]] __attribute__((noipa)) void jump(Context to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void switch_context(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void select_thread(int thread) {
  now.thread = thread;
  now.warp_phase = warp_phases[thread / WARP_SIZE];
  threadIdx = thread_indices[thread];
}

Fiber& wait(State state) {
  if (!kernel->needs_fibers) {
    kernel->needs_fibers = true;
    jump(launch_exit);
  }
  Fiber& fiber = fibers[now.thread];
  fiber.state = state;
  switch_context(fiber.context, scheduler);
  return fiber;
}

void fiber_main() {
  for (;;) {
    wait(FINISHED);
    kernel->invoke(kernel->function, values);
  }
}

__attribute__((noipa)) void start_fiber(int thread) {
  Fiber& fiber = fibers[thread];
  if (!fiber.stack) {
    void* memory = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) fail("out of memory for the threads' stacks");
    mprotect(memory, GUARD_BYTES, PROT_NONE);
    fiber.stack = (char*)memory + GUARD_BYTES;
  }
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = fiber.stack;
  start.uc_stack.ss_size = STACK_BYTES - thread % 64 * 320;  // spreads the tops over cache sets
  makecontext(&start, fiber_main, 0);
  select_thread(thread);
  if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

// Completes the operation that `leader` waits in, if all the live lanes of its mask have arrived.
bool complete_warp_operation(int warp, int lane_count, const Fiber& leader) {
  Fiber* lanes = fibers + warp * WARP_SIZE;
  unsigned present = 0, votes = 0;
  for (int lane = 0; lane < lane_count; lane++) {
    const Fiber& fiber = lanes[lane];
    if (!(leader.mask >> lane & 1) || fiber.state == FINISHED) continue;
    if (fiber.state != AT_WARP_OPERATION || fiber.mask != leader.mask ||
        fiber.operation != leader.operation) {
      return false;
    }
    present |= 1u << lane;
    votes |= unsigned{fiber.offered != 0} << lane;
  }
  for (int lane = 0; lane < lane_count; lane++) {
    if (!(present >> lane & 1)) continue;
    Fiber& fiber = lanes[lane];
    bool has_source = present >> fiber.source_lane & 1;
    u64 shuffled = has_source ? lanes[fiber.source_lane].offered : UNDEFINED_BITS;
    fiber.received = fiber.operation == BALLOT ? votes : shuffled;
    fiber.state = READY;
  }
  if (leader.operation == SYNC) warp_phases[warp]++;  // shuffles do not order memory
  return true;
}

// Runs a warp until each of its threads has finished or reached __syncthreads.
void run_warp(int warp) {
  int first = warp * WARP_SIZE;
  int end = first + WARP_SIZE < thread_count ? first + WARP_SIZE : thread_count;
  for (;;) {
    for (int thread = first; thread < end; thread++) {
      if (fibers[thread].state != READY) continue;
      select_thread(thread);
      stack_top = fibers[thread].stack + STACK_BYTES;
      switch_context(scheduler, fibers[thread].context);
    }
    bool progress = false;
    int waiting = -1;
    for (int thread = first; thread < end; thread++) {
      if (fibers[thread].state != AT_WARP_OPERATION) continue;
      waiting = thread;
      progress |= complete_warp_operation(warp, end - first, fibers[thread]);
    }
    if (waiting < 0) return;
    if (!progress) {
      select_thread(waiting);
      fail("deadlock: not every lane in mask %#x reaches a warp operation", fibers[waiting].mask);
    }
  }
}

// Lets the waiting threads pass __syncthreads. Returns false if all have finished instead.
bool release_barrier() {
  const Fiber* first = nullptr;
  for (int thread = 0; thread < thread_count; thread++) {
    Fiber& fiber = fibers[thread];
    if (fiber.state != AT_BARRIER) continue;
    if (!first) first = &fiber;
    if (fiber.site != first->site) {
      select_thread(thread);
      fail("divergent __syncthreads on lines %d and %d", first->line, fiber.line);
    }
    fiber.state = READY;
  }
  now.phase++;
  return first;
}

void run_block_on_fibers() {
  for (int thread = 0; thread < thread_count; thread++) fibers[thread].state = READY;
  do {
    for (int warp = 0; warp * WARP_SIZE < thread_count; warp++) run_warp(warp);
  } while (release_barrier());
}

void run_block_directly() {
  stack_top = (const char*)__builtin_frame_address(0);
  for (int thread = 0; thread < thread_count; thread++) {
    select_thread(thread);
    kernel->invoke(kernel->function, values);
  }
}

uint3 unflatten(u64 index, uint3 shape) {
  return {unsigned(index % shape.x), unsigned(index / shape.x % shape.y),
          unsigned(index / shape.x / shape.y)};
}

void run_grid(const Argument* arguments, const LaunchShape& shape) {
  gridDim = shape.grid;
  blockDim = shape.block;
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  for (int thread = 0; thread < thread_count; thread++) {
    thread_indices[thread] = unflatten(thread, blockDim);
  }
  while (kernel->needs_fibers && started_fibers < thread_count) start_fiber(started_fibers++);

  load_arguments(*kernel, arguments, shape, values);
  launch_phase = now.phase + 1;
  for (u64 block = 0; block < u64{gridDim.x} * gridDim.y * gridDim.z; block++) {
    blockIdx = unflatten(block, gridDim);
    block_phase = ++now.phase;
    kernel->needs_fibers ? run_block_on_fibers() : run_block_directly();
  }
  store_arguments();
}

// Returns false if the launch was abandoned.
__attribute__((noipa)) bool attempt(const Argument* arguments, const LaunchShape& shape) {
  if (__builtin_setjmp(launch_exit)) return false;
  run_grid(arguments, shape);
  return true;
}

u64 warp_operation(WarpOperation operation, unsigned mask, u64 value, int source_lane) {
  if (!(mask >> sim_lane() & 1)) fail("a warp operation's mask %#x leaves out its caller", mask);
  Fiber& fiber = fibers[now.thread];
  fiber.operation = operation;
  fiber.mask = mask;
  fiber.offered = value;
  fiber.source_lane = source_lane & (WARP_SIZE - 1);
  return wait(AT_WARP_OPERATION).received;
}

}  // namespace

void fail(const char* format, ...) {
  char problem[384];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(problem, sizeof problem, format, arguments);
  va_end(arguments);
  snprintf(message, sizeof message, "%s, in thread (%u,%u,%u) of block (%u,%u,%u)", problem,
           threadIdx.x, threadIdx.y, threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z);
  started_fibers = 0;  // some are left in the middle of the kernel
  jump(launch_exit);
}

}  // namespace sim

using namespace sim;

int sim_lane() { return now.thread % WARP_SIZE; }

void sim_barrier(int line) {
  fibers[now.thread].site = __builtin_return_address(0);
  fibers[now.thread].line = line;
  wait(AT_BARRIER);
}

void sim_sync_warp(unsigned mask) { warp_operation(SYNC, mask, 0, 0); }

u64 sim_shuffle(unsigned mask, u64 value, int source_lane) {
  return warp_operation(SHUFFLE, mask, value, source_lane);
}

unsigned sim_ballot(unsigned mask, int predicate) {
  return warp_operation(BALLOT, mask, predicate, 0);
}

// Returns null, or the fault that ended the launch, in which case no array has changed.
SIM_PUBLIC const char* sim_launch(KernelInfo* info, const Argument* arguments,
                                  const LaunchShape* shape) {
  if (info->parameter_count > MAX_PARAMETERS) return "the checker handles at most 1024 parameters";
  kernel = info;
  message[0] = 0;
  while (!attempt(arguments, *shape)) {
    if (message[0]) return message;
  }
  return nullptr;
}
