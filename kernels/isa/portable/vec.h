// The vector type in plain C++. It is also the definition of what every other vec.h provides.
//
// Everything here and in isa/generic has internal linkage, since each instruction set compiles its own copy.
#pragma once

#include <cstring>

#include "isa/compiler.h"
#include "isa/half.h"
#include "isa/table.h"

namespace qk {
namespace {

constexpr int kLanes = 4;
constexpr int kTileRows = 4;  // the most rows whose sums, two vectors each, stay in registers

struct Floats {
  float v[kLanes];
};
struct Ints {
  uint32_t v[kLanes];  // unsigned, so that sums wrap as they do in hardware
};

#define QK_LANES(Type, value)                           \
  Type result;                                          \
  for (int i = 0; i < kLanes; ++i) result.v[i] = value; \
  return result

template <class Vector>
inline Vector from_bytes(const void* from) {
  Vector result;
  std::memcpy(&result, from, sizeof result);
  return result;
}

// No load or store needs alignment.
inline Floats load(const float* from) { return from_bytes<Floats>(from); }
inline Ints load_ints(const void* from) { return from_bytes<Ints>(from); }
inline Floats load_halves(const void* from) {
  QK_LANES(Floats, half_to_float(from_bytes<uint16_t>(static_cast<const uint8_t*>(from) + 2 * i)));
}
inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
inline void store(int32_t* to, Ints x) { std::memcpy(to, &x, sizeof x); }
// These two take values that fit.
inline void store(int16_t* to, Ints x) {
  for (int i = 0; i < kLanes; ++i) to[i] = int16_t(x.v[i]);
}
inline void store(int8_t* to, Ints x) {
  for (int i = 0; i < kLanes; ++i) to[i] = int8_t(x.v[i]);
}

inline Floats splat(float x) { QK_LANES(Floats, x); }
inline Ints splat(int32_t x) { QK_LANES(Ints, uint32_t(x)); }
inline float first(Floats x) { return x.v[0]; }

inline Floats operator+(Floats a, Floats b) { QK_LANES(Floats, a.v[i] + b.v[i]); }
inline Floats operator-(Floats a, Floats b) { QK_LANES(Floats, a.v[i] - b.v[i]); }
inline Floats operator*(Floats a, Floats b) { QK_LANES(Floats, a.v[i] * b.v[i]); }
inline Floats operator/(Floats a, Floats b) { QK_LANES(Floats, a.v[i] / b.v[i]); }
// a * b + c, rounded once where kFused.
constexpr bool kFused = false;
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
// A NaN in `b` is the result. One in `a` may or may not be.
inline Floats min(Floats a, Floats b) { QK_LANES(Floats, a.v[i] < b.v[i] ? a.v[i] : b.v[i]); }
inline Floats max(Floats a, Floats b) { QK_LANES(Floats, a.v[i] > b.v[i] ? a.v[i] : b.v[i]); }
inline Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
  QK_LANES(Floats, a.v[i] < b.v[i] ? yes.v[i] : no.v[i]);
}

inline Ints operator+(Ints a, Ints b) { QK_LANES(Ints, a.v[i] + b.v[i]); }
inline Ints operator-(Ints a, Ints b) { QK_LANES(Ints, a.v[i] - b.v[i]); }
inline Ints operator*(Ints a, Ints b) { QK_LANES(Ints, a.v[i] * b.v[i]); }
inline Ints operator&(Ints a, Ints b) { QK_LANES(Ints, a.v[i] & b.v[i]); }
inline Ints operator^(Ints a, Ints b) { QK_LANES(Ints, a.v[i] ^ b.v[i]); }
inline Ints operator<<(Ints a, int bits) { QK_LANES(Ints, a.v[i] << bits); }
inline Ints operator>>(Ints a, int bits) { QK_LANES(Ints, a.v[i] >> bits); }  // shifts zeros in
inline Ints max(Ints a, Ints b) { QK_LANES(Ints, int32_t(a.v[i]) > int32_t(b.v[i]) ? a.v[i] : b.v[i]); }

inline Ints as_ints(Floats x) { return from_bytes<Ints>(&x); }
inline Floats as_floats(Ints x) { return from_bytes<Floats>(&x); }
inline Floats to_floats(Ints x) { QK_LANES(Floats, float(int32_t(x.v[i]))); }
// To the nearest, halves to even, for values under 2^22 in size.
inline Ints to_ints(Floats x) { return as_ints(x + as_floats(splat(kFloatBias))) - splat(kFloatBias); }

// The even, or odd, lanes of `a` and then of `b`.
inline Floats evens(Floats a, Floats b) { return {{a.v[0], a.v[2], b.v[0], b.v[2]}}; }
inline Floats odds(Floats a, Floats b) { return {{a.v[1], a.v[3], b.v[1], b.v[3]}}; }
// Lane i takes lane i ^ kDistance.
template <int kDistance>
inline Floats exchange(Floats x) {
  QK_LANES(Floats, x.v[i ^ kDistance]);
}

}  // namespace
}  // namespace qk
