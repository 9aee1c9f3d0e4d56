// Checks every load and store of a kernel, through the calls that -fsanitize inserts.
//
// A kernel works on copies of its arrays, each alone in a large slot of the address space. So an
// overrun cannot land in a neighbour from the same arena, and a shift finds an address's array.
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include <algorithm>
#include <vector>

#include "runtime.h"

namespace sim {
namespace {

constexpr int SLOT_BITS = 32;
constexpr size_t SLOT_COUNT = 256;
constexpr size_t SLOT_MARGIN = size_t{1} << 30;  // before and after the array
constexpr size_t MAX_ARRAY_BYTES = (size_t{1} << SLOT_BITS) - 2 * SLOT_MARGIN;
constexpr size_t KEPT_ALIGNMENT = 256;
constexpr size_t MAX_SHARED_BYTES = 48 << 10;

enum Access { READ, WRITE, ATOMIC };
const char* const ACCESS_NAMES[] = {"read", "write", "atomic"};

// The history of one element. Two readers are enough: any writer differs from one of them.
struct Cell {
  Stamp writer, readers[2];
};

// An argument, several overlapping arguments, or a __shared__ variable.
struct Region {
  char* data;
  size_t size;
  int cell_bits;
  bool written;
  const char* shared_name;  // null for arguments
  const void* identity;     // where the argument really is, or which __shared__ variable this is
  int argument;
  // These outlive the launch, so that the slot's next region needs no system call.
  Cell* cells;
  size_t cell_capacity, data_capacity;
};

char* slots;
Region regions[SLOT_COUNT];
size_t region_count;
size_t shared_bytes, dynamic_shared_bytes;
const KernelInfo* running_kernel;

void* reserve(size_t size, int protection) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory = mmap(nullptr, size, protection, flags, -1, 0);
  if (memory == MAP_FAILED) fail("the checker cannot reserve %zu bytes of address space", size);
  return memory;
}

Region& add_region(const void* identity, size_t size, size_t item_size, size_t misalignment) {
  if (region_count == SLOT_COUNT) fail("the checker handles at most %zu arrays", SLOT_COUNT);
  if (size > MAX_ARRAY_BYTES) fail("the checker handles arrays of at most 2 GiB");
  if (!slots) slots = (char*)reserve(SLOT_COUNT << SLOT_BITS, PROT_NONE);
  char* start = slots + (region_count << SLOT_BITS) + SLOT_MARGIN;
  Region& region = regions[region_count++];
  if (size + KEPT_ALIGNMENT > region.data_capacity) {
    if (mprotect(start, size + KEPT_ALIGNMENT, PROT_READ | PROT_WRITE)) fail("out of memory");
    region.data_capacity = size + KEPT_ALIGNMENT;
  }
  // A structure may have members that different threads own, hence at most 4 bytes a cell.
  region.cell_bits = __builtin_ctz(item_size | 4);
  size_t cell_count = (size >> region.cell_bits) + 1;
  if (cell_count > region.cell_capacity) {
    Cell* cells = (Cell*)reserve(2 * cell_count * sizeof(Cell), PROT_READ | PROT_WRITE);
    if (region.cells) munmap(region.cells, region.cell_capacity * sizeof(Cell));
    region.cells = cells;
    region.cell_capacity = 2 * cell_count;
  }
  region.data = start + misalignment;
  region.size = size;
  region.identity = identity;
  region.written = false;
  region.shared_name = nullptr;
  return region;
}

inline Region* region_of(const void* address) {
  size_t slot = ((uintptr_t)address - (uintptr_t)slots) >> SLOT_BITS;
  return slot < region_count ? &regions[slot] : nullptr;
}

const char* describe(const Region& region, const void* address) {
  static char text[200];
  long offset = (const char*)address - region.data;
  if (region.shared_name) {
    snprintf(text, sizeof text, "byte %ld of __shared__ %s (%zu bytes)", offset,
             region.shared_name, region.size);
  } else {
    snprintf(text, sizeof text, "byte %ld of argument %d (%zu bytes)", offset, region.argument,
             region.size);
  }
  return text;
}

// A thread that passes a fence and then an atomic releases what its block did before the last
// barrier. One that passes an atomic on the same word and then a fence acquires that for its own
// block, from the next barrier on.
struct Release {
  u64 begin, end;  // phases
  const void* word;
};
struct Event {
  Stamp stamp;
  const void* word;

  bool is_this_threads() const { return stamp.phase == now.phase && stamp.thread == now.thread; }
};
std::vector<Release> releases;
Event last_fence, last_atomic, last_acquire;

__attribute__((noinline)) bool is_acquired(Stamp earlier) {
  if (last_acquire.stamp.phase < block_phase || last_acquire.stamp.phase == now.phase) return false;
  auto found = std::partition_point(releases.begin(), releases.end(),
                                    [&](const Release& x) { return x.end <= earlier.phase; });
  return found != releases.end() && found->begin <= earlier.phase &&
         found->word == last_acquire.word;
}

// Whether nothing orders an earlier access before the present one.
inline bool is_concurrent(Stamp earlier, const Region& region) {
  if (earlier.phase < block_phase) {
    return earlier.phase >= launch_phase && !region.shared_name && !is_acquired(earlier);
  }
  if (earlier.phase != now.phase || earlier.thread == now.thread) return false;
  bool same_warp = earlier.thread / WARP_SIZE == now.thread / WARP_SIZE;
  return !same_warp || earlier.warp_phase == now.warp_phase;
}

[[noreturn]] __attribute__((cold)) void fail_race(Access access, Access earlier_access,
                                                  Stamp earlier, const Region& region,
                                                  const void* address) {
  fail("race: %s at %s after a %s by thread %d of %s block", ACCESS_NAMES[access],
       describe(region, address), earlier_access == WRITE ? "write" : "read or atomic",
       (int)earlier.thread, earlier.phase < block_phase ? "another" : "the same");
}

__attribute__((noinline)) void check_outside_arrays(const char* address, size_t size,
                                                    Access access) {
  if (address >= (const char*)__builtin_frame_address(0) && address < stack_top) return;
  if (address >= running_kernel->image_begin && address < running_kernel->image_end) {
    if (access == READ) return;
    fail("write to a __device__ variable, which the simulated GPU does not support");
  }
  fail("out-of-bounds %zu-byte %s at address %p, far from every argument", size,
       ACCESS_NAMES[access], address);
}

// An atomic counts as a read: it races only with plain writes. That admits the plain read which
// opens a compare-and-swap loop.
__attribute__((always_inline)) inline void check(const void* address, size_t size,
                                                 size_t alignment, Access access) {
  Region* region = region_of(address);
  if (!region) return check_outside_arrays((const char*)address, size, access);
  size_t offset = (const char*)address - region->data;
  if (offset > region->size || size > region->size - offset) {
    fail("out-of-bounds %zu-byte %s at %s", size, ACCESS_NAMES[access], describe(*region, address));
  }
  if ((uintptr_t)address & (alignment - 1)) {
    fail("misaligned %zu-byte %s at %s", size, ACCESS_NAMES[access], describe(*region, address));
  }
  if (access != READ) region->written = true;

  Cell* last = region->cells + ((offset + size - 1) >> region->cell_bits);
  for (Cell* cell = region->cells + (offset >> region->cell_bits); cell <= last; cell++) {
    if (is_concurrent(cell->writer, *region)) {
      fail_race(access, WRITE, cell->writer, *region, address);
    }
    if (access == WRITE) {
      for (Stamp reader : cell->readers) {
        if (is_concurrent(reader, *region)) fail_race(access, READ, reader, *region, address);
      }
      cell->writer = now;
    } else {
      if (region->shared_name && cell->writer.phase < block_phase) {
        fail("uninitialised %s at %s", ACCESS_NAMES[access], describe(*region, address));
      }
      cell->readers[is_concurrent(cell->readers[0], *region)] = now;
    }
  }
}

struct Span {
  char *begin, *end;
};

Span span_of(const Argument& argument) {
  char* begin = *(char* const*)argument.value;
  return {begin, begin + argument.extent};
}

// The region for argument `index`. Overlapping arguments share one, so that they still alias.
Region& argument_region(const KernelInfo& kernel, const Argument* arguments, size_t index) {
  Span span = span_of(arguments[index]);
  size_t item_size = kernel.parameters[index].size;
  for (bool grew = arguments[index].extent > 0; grew;) {
    grew = false;
    for (size_t i = 0; i < kernel.parameter_count; i++) {
      if (!arguments[i].extent) continue;
      Span other = span_of(arguments[i]);
      if (other.end <= span.begin || other.begin >= span.end) continue;
      item_size |= kernel.parameters[i].size;  // the lowest bit decides the size of a cell
      if (other.begin < span.begin) span.begin = other.begin, grew = true;
      if (other.end > span.end) span.end = other.end, grew = true;
    }
  }
  size_t size = span.end - span.begin;
  for (size_t i = 0; i < region_count; i++) {
    if (regions[i].identity == span.begin && regions[i].size == size) return regions[i];
  }
  Region& region = add_region(span.begin, size, item_size, (uintptr_t)span.begin % KEPT_ALIGNMENT);
  region.argument = index;
  memcpy(region.data, span.begin, size);
  return region;
}

}  // namespace

void load_arguments(const KernelInfo& kernel, const Argument* arguments, const LaunchShape& shape,
                    const void** values) {
  static char* pointers[MAX_PARAMETERS];
  running_kernel = &kernel;
  region_count = shared_bytes = 0;
  releases.clear();
  dynamic_shared_bytes = shape.dynamic_shared_bytes;
  for (size_t i = 0; i < kernel.parameter_count; i++) {
    values[i] = arguments[i].value;
    if (!kernel.parameters[i].is_pointer) continue;
    char* address = span_of(arguments[i]).begin;
    if (!address) continue;  // a kernel may test for null
    Region& region = argument_region(kernel, arguments, i);
    if (address == region.identity && arguments[i].extent == region.size) region.argument = i;
    pointers[i] = region.data + (address - (const char*)region.identity);
    values[i] = &pointers[i];
  }
}

void store_arguments() {
  for (Region* region = regions; region < regions + region_count; region++) {
    if (region->written && !region->shared_name) {
      memcpy((void*)region->identity, region->data, region->size);
    }
  }
}

}  // namespace sim

using namespace sim;

void* sim_shared(const char* name, const void* identity, size_t size, size_t item_size) {
  for (size_t i = region_count; i-- && regions[i].shared_name;) {
    if (regions[i].identity == identity) return regions[i].data;
  }
  shared_bytes += size;
  if (shared_bytes > MAX_SHARED_BYTES) fail("more than 48 KiB of shared memory");
  Region& region = add_region(identity, size, item_size, 0);
  region.shared_name = name;
  return region.data;
}

void* sim_dynamic_shared(const char* name) {
  return sim_shared(name, &dynamic_shared_bytes, dynamic_shared_bytes, 1);
}

void sim_check_atomic(const void* address, size_t size) {
  check(address, size, size, ATOMIC);
  if (last_fence.is_this_threads()) releases.push_back({block_phase, now.phase, address});
  last_atomic = {now, address};
}

void sim_fence() {
  last_fence = {now, nullptr};
  if (last_atomic.is_this_threads()) last_acquire = last_atomic;
}

void sim_check_alignment(const void* address, size_t size) {
  Region* region = region_of(address);
  if (region && (uintptr_t)address % size) {
    fail("misaligned %zu-byte vector at %s", size, describe(*region, address));
  }
}

void sim_trap() { fail("__trap()"); }

// ThreadSanitizer's interface.

#define ACCESS_HOOKS(size)                                                               \
  SIM_PUBLIC void __tsan_read##size(void* address) { check(address, size, size, READ); } \
  SIM_PUBLIC void __tsan_write##size(void* address) { check(address, size, size, WRITE); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
SIM_PUBLIC void __tsan_read_range(void* address, size_t size) { check(address, size, 1, READ); }
SIM_PUBLIC void __tsan_write_range(void* address, size_t size) { check(address, size, 1, WRITE); }
SIM_PUBLIC void __tsan_init() {}

// UndefinedBehaviorSanitizer's interface. Each report begins with a place in the source.

struct SourceLocation {
  const char* file;
  unsigned line, column;
};

#define UNDEFINED_HOOK(name, problem)                                  \
  SIM_PUBLIC void __ubsan_handle_##name(const SourceLocation* where) { \
    fail(problem " on line %u", where->line);                          \
  }
UNDEFINED_HOOK(add_overflow, "signed overflow in an addition")
UNDEFINED_HOOK(sub_overflow, "signed overflow in a subtraction")
UNDEFINED_HOOK(mul_overflow, "signed overflow in a multiplication")
UNDEFINED_HOOK(negate_overflow, "signed overflow in a negation")
UNDEFINED_HOOK(divrem_overflow, "integer division by zero or overflow")
UNDEFINED_HOOK(shift_out_of_bounds, "shift count out of range")
UNDEFINED_HOOK(out_of_bounds, "out-of-bounds index into a local or __shared__ array")
