// Products, convolutions and attention, one element to a thread, and the kernels of im2col.
// The includer defines `real` for elements and `number` for sums. Tensors have their channels
// last, and three spatial axes.

typedef long long wide;

struct Product {
  wide rows, columns, depth, a_row, a_depth, b_depth, b_column;  // the last four are strides
};

struct Geometry {
  wide batch, channels, outputs, groups, in[3], out[3], kernel[3], stride[3], pad[3], dilation[3];
};

#define KERNEL extern "C" __global__ void __launch_bounds__(256, 2)
#define THREAD_BELOW(count)                     \
  wide thread = blockIdx.x * 256LL + threadIdx.x; \
  if (thread >= count) return
// With `places`, a kernel computes only the elements listed there, side by side.
#define ELEMENT (places ? places[thread] : thread)

__device__ inline number multiply_add(number a, number b, number c) { return fma(a, b, c); }

__device__ inline wide volume(const wide* size) { return size[0] * size[1] * size[2]; }

__device__ inline wide take(wide& flat, wide size) {
  wide rest = flat % size;
  flat /= size;
  return rest;
}

struct Point {
  wide d, h, w;
};

__device__ inline Point take_point(wide& flat, const wide* size) {
  Point p;
  p.w = take(flat, size[2]), p.h = take(flat, size[1]), p.d = take(flat, size[0]);
  return p;
}

#define FOR_POINTS(p, size)                      \
  for (Point p = {0, 0, 0}; p.d < size[0]; p.d++) \
    for (p.h = 0; p.h < size[1]; p.h++)           \
      for (p.w = 0; p.w < size[2]; p.w++)

// The number of a pixel among all images, or -1 if it lies outside.
__device__ inline wide pixel(wide image, wide d, wide h, wide w, const wide* size) {
  if (d < 0 || d >= size[0] || h < 0 || h >= size[1] || w < 0 || w >= size[2]) return -1;
  return ((image * size[0] + d) * size[1] + h) * size[2] + w;
}

__device__ inline wide seen_along(const Geometry& g, int axis, wide window, wide tap) {
  return window * g.stride[axis] - g.pad[axis] + tap * g.dilation[axis];
}

// The input pixel under a tap of a window.
__device__ inline wide seen(const Geometry& g, wide image, const Point& window, const Point& tap) {
  return pixel(image, seen_along(g, 0, window.d, tap.d), seen_along(g, 1, window.h, tap.h),
               seen_along(g, 2, window.w, tap.w), g.in);
}

__device__ inline wide seer_along(const Geometry& g, int axis, wide place, wide tap) {
  wide start = place + g.pad[axis] - tap * g.dilation[axis];
  return start < 0 || start % g.stride[axis] ? -1 : start / g.stride[axis];
}

// The window that sees an input pixel with a tap.
__device__ inline wide seer(const Geometry& g, wide image, const Point& place, const Point& tap) {
  return pixel(image, seer_along(g, 0, place.d, tap.d), seer_along(g, 1, place.h, tap.h),
               seer_along(g, 2, place.w, tap.w), g.out);
}

KERNEL product(wide count, const wide* places, Product p, const real* a, const real* b, real* c) {
  THREAD_BELOW(count);
  wide item = ELEMENT, column = take(item, p.columns), row = take(item, p.rows);
  a += item * p.rows * p.depth + row * p.a_row;
  b += item * p.depth * p.columns + column * p.b_column;
  number total = 0;
  for (wide i = 0; i < p.depth; i++)
    total = multiply_add(a[i * p.a_depth], b[i * p.b_depth], total);
  c[thread] = total;
}

KERNEL forward(wide count, const wide* places, Geometry g, const real* x, const real* w, real* y) {
  THREAD_BELOW(count);
  wide image = ELEMENT, output = take(image, g.outputs), each = g.channels / g.groups;
  Point window = take_point(image, g.out);
  x += output / (g.outputs / g.groups) * each;
  w += output * volume(g.kernel) * each;
  number total = 0;
  FOR_POINTS(tap, g.kernel) {
    wide at = seen(g, image, window, tap);
    for (wide c = 0; at >= 0 && c < each; c++)
      total = multiply_add(x[at * g.channels + c], w[c], total);
    w += each;
  }
  y[thread] = total;
}

KERNEL data_grad(wide count, const wide* places, Geometry g, const real* y, const real* w, real* x) {
  THREAD_BELOW(count);
  wide image = ELEMENT, channel = take(image, g.channels), each = g.channels / g.groups;
  Point place = take_point(image, g.in);
  wide outputs = g.outputs / g.groups, filter = volume(g.kernel) * each;
  y += channel / each * outputs;
  w += channel / each * outputs * filter + channel % each;
  number total = 0;
  FOR_POINTS(tap, g.kernel) {
    wide at = seer(g, image, place, tap);
    for (wide k = 0; at >= 0 && k < outputs; k++)
      total = multiply_add(y[at * g.outputs + k], w[k * filter], total);
    w += each;
  }
  x[thread] = total;
}

// With `places`, each image's share of an element has a thread and a result of its own.
KERNEL filter_grad(wide count, const wide* places, Geometry g, const real* x, const real* y,
                   real* w) {
  THREAD_BELOW(count);
  wide first = places ? thread % g.batch : 0, stop = places ? first + 1 : g.batch;
  wide output = places ? places[thread / g.batch] : thread;
  wide each = g.channels / g.groups, channel = take(output, each);
  Point tap = take_point(output, g.kernel);
  x += output / (g.outputs / g.groups) * each + channel;
  y += first * volume(g.out) * g.outputs + output;
  number total = 0;
  for (wide image = first; image < stop; image++) {
    number part = 0;  // short sums lose fewer digits
    FOR_POINTS(window, g.out) {
      wide at = seen(g, image, window, tap);
      if (at >= 0) part = multiply_add(x[at * g.channels], *y, part);
      y += g.outputs;
    }
    total += part;
  }
  w[thread] = total;
}

struct Heads {
  wide queries, keys, width, value_width;
};

KERNEL attention(wide count, const wide* places, Heads h, const real* q, const real* k,
                 const real* v, real* y) {
  THREAD_BELOW(count);
  wide query = ELEMENT, column = take(query, h.value_width), first_key = query / h.queries * h.keys;
  number highest = -1e30f, weights = 0, total = 0;
  for (wide key = first_key; key < first_key + h.keys; key++) {
    number score = 0;
    for (wide i = 0; i < h.width; i++)
      score = multiply_add(q[query * h.width + i], k[key * h.width + i], score);
    number top = fmax(highest, score), decay = exp(highest - top), weight = exp(score - top);
    weights = weights * decay + weight;
    total = total * decay + weight * v[key * h.value_width + column];
    highest = top;
  }
  y[thread] = total / weights;
}

// Each matrix of a stack, from (rows, columns) to (columns, rows).
KERNEL transpose(wide count, wide rows, wide columns, const real* x, real* y) {
  THREAD_BELOW(count);
  wide matrix = thread, row = take(matrix, rows), column = take(matrix, columns);
  y[thread] = (number)x[(matrix * rows + row) * columns + column];
}

// Columns are (window, group, tap, channel).
KERNEL im2col(wide count, Geometry g, const real* x, real* columns) {
  THREAD_BELOW(count);
  wide image = thread, each = g.channels / g.groups, channel = take(image, each);
  Point tap = take_point(image, g.kernel);
  channel += take(image, g.groups) * each;
  Point window = take_point(image, g.out);
  wide at = seen(g, image, window, tap);
  columns[thread] = at < 0 ? 0 : (number)x[at * g.channels + channel];
}

// Each element gathers its terms, so there are no atomics and every run gives the same bits.
KERNEL col2im(wide count, Geometry g, const real* columns, real* x) {
  THREAD_BELOW(count);
  wide image = thread, channel = take(image, g.channels), each = g.channels / g.groups;
  Point place = take_point(image, g.in);
  wide taps = volume(g.kernel);
  columns += channel / each * taps * each + channel % each;
  number total = 0;
  FOR_POINTS(tap, g.kernel) {
    wide at = seer(g, image, place, tap);
    if (at >= 0) total += columns[at * taps * g.channels];
    columns += each;
  }
  x[thread] = total;
}

// -1, 0 or 1, scattered. Their sums are exact in TF32 too.
KERNEL scatter_digits(wide count, wide seed, real* x) {
  THREAD_BELOW(count);
  unsigned long long bits = (thread + seed) * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 32) * 0xD6E8FEB86659FD93ull;
  x[thread] = (int)((bits >> 32) % 3) - 1;
}

KERNEL pick(wide count, const wide* places, const real* x, real* picked) {
  THREAD_BELOW(count);
  picked[thread] = (number)x[ELEMENT];
}

KERNEL count_nans(wide count, const real* x, unsigned long long* total) {
  THREAD_BELOW(count);
  if (x[thread] != x[thread]) atomicAdd(total, 1ull);
}
