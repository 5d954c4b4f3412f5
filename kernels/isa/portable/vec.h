// The vector type for any CPU. It is also the definition of what every other vec.h provides.
//
// Everything here and in isa/generic has internal linkage, since each instruction set compiles its own copy.
#pragma once

#include <bit>
#include <cstring>

#include "isa/compiler.h"
#include "isa/portable/lanes.h"
#include "isa/table.h"

namespace qk {
namespace {

constexpr int kLanes = 4;
constexpr int kTileRows = 4;  // the most rows whose sums, two vectors each, stay in registers

struct Floats {
  Lanes<float> v;
};
struct Ints {
  Lanes<uint32_t> v;  // unsigned, so that sums wrap as they do in hardware
};

template <class Vector>
inline Vector from_bytes(const void* from) {
  Vector result;
  std::memcpy(&result, from, sizeof result);
  return result;
}

template <class T>
inline Lanes<T> lanes_of(Ints x) {
  return std::bit_cast<Lanes<T>>(x.v);
}
template <class Vector>
inline Ints from_lanes(Vector x) {
  return {std::bit_cast<Lanes<uint32_t>>(x)};
}

// No load or store needs alignment.
inline Floats load(const float* from) { return from_bytes<Floats>(from); }
inline Ints load_ints(const void* from) { return from_bytes<Ints>(from); }
inline Ints load(const int8_t* from) { return from_lanes(Lanes<int32_t>{from[0], from[1], from[2], from[3]}); }
inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
inline void store(int32_t* to, Ints x) { std::memcpy(to, &x, sizeof x); }
// These two take values that fit.
inline void store(int16_t* to, Ints x) {
  for (int i = 0; i < kLanes; ++i) to[i] = int16_t(x.v[i]);
}
inline void store(int8_t* to, Ints x) {
  for (int i = 0; i < kLanes; ++i) to[i] = int8_t(x.v[i]);
}

inline Floats splat(float x) { return {Lanes<float>{x, x, x, x}}; }
inline Ints splat(int32_t x) { return from_lanes(Lanes<int32_t>{x, x, x, x}); }
inline float first(Floats x) { return x.v[0]; }

inline Floats operator+(Floats a, Floats b) { return {a.v + b.v}; }
inline Floats operator-(Floats a, Floats b) { return {a.v - b.v}; }
inline Floats operator*(Floats a, Floats b) { return {a.v * b.v}; }
inline Floats operator/(Floats a, Floats b) { return {a.v / b.v}; }
// a * b + c, rounded once where kFused.
constexpr bool kFused = false;
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline Floats if_less(Floats a, Floats b, Floats yes, Floats no) { return {where_less(a.v, b.v, yes.v, no.v)}; }
// A NaN in `b` is the result. One in `a` may or may not be.
inline Floats min(Floats a, Floats b) { return if_less(a, b, a, b); }
inline Floats max(Floats a, Floats b) { return if_less(b, a, a, b); }

inline Ints operator+(Ints a, Ints b) { return {a.v + b.v}; }
inline Ints operator-(Ints a, Ints b) { return {a.v - b.v}; }
inline Ints operator*(Ints a, Ints b) { return {a.v * b.v}; }
inline Ints operator&(Ints a, Ints b) { return {a.v & b.v}; }
inline Ints operator^(Ints a, Ints b) { return {a.v ^ b.v}; }
inline Ints operator<<(Ints a, int bits) { return {a.v << bits}; }
inline Ints operator>>(Ints a, int bits) { return {a.v >> bits}; }  // shifts zeros in
inline Ints max(Ints a, Ints b) {
  const Lanes<int32_t> left = lanes_of<int32_t>(a), right = lanes_of<int32_t>(b);
  return from_lanes(where_less(right, left, left, right));
}
inline Ints max_unsigned(Ints a, Ints b) { return {where_less(b.v, a.v, a.v, b.v)}; }

inline Ints as_ints(Floats x) { return from_lanes(x.v); }
inline Floats as_floats(Ints x) { return {lanes_of<float>(x)}; }
inline Floats to_floats(Ints x) {
  const Lanes<int32_t> whole = lanes_of<int32_t>(x);
  return {Lanes<float>{float(whole[0]), float(whole[1]), float(whole[2]), float(whole[3])}};
}
// To the nearest, halves to even, for values under 2^22 in size.
inline Ints to_ints(Floats x) { return as_ints(x + as_floats(splat(kFloatBias))) - splat(kFloatBias); }

inline Floats load_halves(const void* from) {
  uint16_t halves[kLanes];
  std::memcpy(halves, from, sizeof halves);
  const Ints bits{Lanes<uint32_t>{halves[0], halves[1], halves[2], halves[3]}}, size = bits & splat(0x7FFF);
  const Ints rebias = splat(112 << 23), normal = (size << 13) + rebias;
  const Floats whole = to_floats(size);
  const Floats large = if_less(whole, splat(float(0x7C00)), as_floats(normal), as_floats(normal + rebias));
  return as_floats(as_ints(if_less(whole, splat(float(0x400)), whole * splat(0x1p-24f), large)) ^ (bits ^ size) << 16);
}

// The even, or odd, lanes of `a` and then of `b`.
inline Floats evens(Floats a, Floats b) { return {Lanes<float>{a.v[0], a.v[2], b.v[0], b.v[2]}}; }
inline Floats odds(Floats a, Floats b) { return {Lanes<float>{a.v[1], a.v[3], b.v[1], b.v[3]}}; }
// Lane i takes lane i ^ kDistance.
template <int kDistance>
inline Floats exchange(Floats x) {
  return {Lanes<float>{x.v[kDistance], x.v[1 ^ kDistance], x.v[2 ^ kDistance], x.v[3 ^ kDistance]}};
}

}  // namespace
}  // namespace qk
