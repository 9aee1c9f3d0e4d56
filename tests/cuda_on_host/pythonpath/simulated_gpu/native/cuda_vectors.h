// CUDA's vector types. They copy member by member, because g++ does not instrument every copy
// of a whole structure, and they check the alignment that a GPU's wide accesses need.
#pragma once
#include "interface.h"

namespace sim {

template <class T> struct alignas(2 * sizeof(T)) Vector2 {
  T x, y;
  Vector2() = default;
  Vector2(T x, T y) : x(x), y(y) {}
  Vector2(const Vector2& other) { *this = other; }
  Vector2& operator=(const Vector2& other) {
    sim_check_alignment(this, sizeof other);
    sim_check_alignment(&other, sizeof other);
    x = other.x, y = other.y;
    return *this;
  }
};

template <class T> struct alignas(4 * sizeof(T)) Vector4 {
  T x, y, z, w;
  Vector4() = default;
  Vector4(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
  Vector4(const Vector4& other) { *this = other; }
  Vector4& operator=(const Vector4& other) {
    sim_check_alignment(this, sizeof other);
    sim_check_alignment(&other, sizeof other);
    x = other.x, y = other.y, z = other.z, w = other.w;
    return *this;
  }
};

}  // namespace sim

#define SIM_VECTOR2(name, T)    \
  using name = sim::Vector2<T>; \
  inline name make_##name(T x, T y) { return {x, y}; }
#define SIM_VECTOR4(name, T)    \
  using name = sim::Vector4<T>; \
  inline name make_##name(T x, T y, T z, T w) { return {x, y, z, w}; }

SIM_VECTOR2(float2, float)
SIM_VECTOR2(double2, double)
SIM_VECTOR2(int2, int)
SIM_VECTOR2(uint2, unsigned)
SIM_VECTOR4(float4, float)
SIM_VECTOR4(int4, int)
SIM_VECTOR4(uint4, unsigned)
