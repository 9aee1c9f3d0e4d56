// CUDA's math library and intrinsics, on the host's libm.
#pragma once

#define SIM_UNARY(name)           \
  extern "C" float name##f(float); \
  extern "C" double name(double);  \
  inline float name(float x) { return name##f(x); }
#define SIM_BINARY(name)                  \
  extern "C" float name##f(float, float); \
  extern "C" double name(double, double); \
  inline float name(float x, float y) { return name##f(x, y); } \
  template <class X, class Y> double name(X x, Y y) { return name((double)x, (double)y); }

SIM_UNARY(exp) SIM_UNARY(exp2) SIM_UNARY(expm1)
SIM_UNARY(log) SIM_UNARY(log2) SIM_UNARY(log10) SIM_UNARY(log1p)
SIM_UNARY(sin) SIM_UNARY(cos) SIM_UNARY(tan) SIM_UNARY(asin) SIM_UNARY(acos) SIM_UNARY(atan)
SIM_UNARY(sinh) SIM_UNARY(cosh) SIM_UNARY(tanh) SIM_UNARY(erf) SIM_UNARY(erfc)
SIM_UNARY(sqrt) SIM_UNARY(cbrt) SIM_UNARY(fabs)
SIM_UNARY(floor) SIM_UNARY(ceil) SIM_UNARY(trunc) SIM_UNARY(round)
SIM_UNARY(rint) SIM_UNARY(nearbyint)
SIM_BINARY(pow) SIM_BINARY(fmax) SIM_BINARY(fmin) SIM_BINARY(fmod)
SIM_BINARY(copysign) SIM_BINARY(atan2) SIM_BINARY(hypot) SIM_BINARY(nextafter)

extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline float pow(float x, int y) { return powf(x, y); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

#define __expf expf
#define __logf logf
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fdividef(float x, float y) { return x / y; }

template <class T> bool isnan(T x) { return x != x; }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
template <class T> T abs(T x) { return x <= 0 ? 0 - x : x; }
inline long long llabs(long long x) { return abs(x); }

// Like fmin and fmax, these return the other operand when one is NaN.
template <class X, class Y> auto min(X x, Y y) -> decltype(x + y) {
  return y < x || x != x ? y : x;
}
template <class X, class Y> auto max(X x, Y y) -> decltype(x + y) {
  return y > x || x != x ? y : x;
}

#define SIM_BIT_CAST(name, To, From) \
  inline To name(From x) { return __builtin_bit_cast(To, x); }
SIM_BIT_CAST(__int_as_float, float, int)
SIM_BIT_CAST(__uint_as_float, float, unsigned)
SIM_BIT_CAST(__float_as_int, int, float)
SIM_BIT_CAST(__float_as_uint, unsigned, float)
SIM_BIT_CAST(__longlong_as_double, double, long long)
SIM_BIT_CAST(__double_as_longlong, long long, double)

// host_compiler.py rewrites PTX's conversions of float16 into these.
inline unsigned short sim_rn_f16_f32(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
inline float sim_f32_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
  return (unsigned __int128)x * y >> 64;
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
