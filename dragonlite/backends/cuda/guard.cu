// The error word, and the rescue of what a failed step is about to overwrite.
// The includer defines `real`, and SEGMENTS(F), which applies F to 0, 1, 2 and so on.

typedef long long wide;

#define KERNEL extern "C" __global__ void __launch_bounds__(256, 2)
#define FOR_BELOW(count) \
  for (wide i = blockIdx.x * 256LL + threadIdx.x; i < count; i += gridDim.x * 256LL)

enum { FAILED = 1, RESCUED = 2 };

// A cost must be finite. An alarm is minus infinity unless it holds a bad index.
KERNEL watch(wide count, int is_alarm, const real* x, real* copy, int* word) {
  FOR_BELOW(count) {
    real value = copy[i] = x[i];
    bool finite = value - value == 0;
    if (is_alarm ? finite || !(value < 0) : !finite) atomicOr(word, FAILED);
  }
}

#define PARAMETERS(n) , const unsigned char *from##n, wide bytes##n
#define CHOOSE(n) \
  if (segment == n) from = from##n, bytes = bytes##n;
#define COUNT(n) +1

// It copies only after a failure, so it is written to compile quickly, as one loop.
KERNEL rescue(const int* word, unsigned char* to SEGMENTS(PARAMETERS)) {
  if (*word != FAILED) return;
#pragma unroll 1
  for (int segment = 0; segment < SEGMENTS(COUNT); segment++) {
    const unsigned char* from = nullptr;
    wide bytes = 0;
    SEGMENTS(CHOOSE)
    FOR_BELOW(bytes) to[i] = from[i];
    to += bytes;
  }
}

KERNEL seal(int* word, int* copy) {
  FOR_BELOW(1) *word = *copy = *word ? FAILED | RESCUED : 0;
}
