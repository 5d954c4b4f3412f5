// Reductions, exponentials and activation functions over the vector type, whose vec.h must come first.
#pragma once

#include <cfloat>
#include <cstring>

#include "isa/table.h"

namespace qk {
namespace {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kVectorBytes = 4 * kLanes;
constexpr int32_t kSignBit = INT32_MIN, kInfinityBits = 0x7F800000, kNanBits = 0x7FC00000;

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }

// Prefetches into the second-level cache. The address need not lie within an array.
QK_INLINE void fetch_line(std::uintptr_t address) { QK_PREFETCH_L2(reinterpret_cast<const void*>(address)); }

// The first `count` floats, where there may be fewer than a vector holds.
QK_INLINE Floats load_some(const float* from, int64_t count, float fill = 0) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  store(lanes, splat(fill));
  std::memcpy(lanes, from, size_t(count) * sizeof(float));
  return load(lanes);
}

QK_INLINE void store_some(float* to, Floats x, int64_t count) {
  if (count >= kLanes) return store(to, x);
  float lanes[kLanes];
  store(lanes, x);
  std::memcpy(to, lanes, size_t(count) * sizeof(float));
}

// Calls body(index, how many) for each vector of `count` floats. In the main loop the second is a constant.
template <class Body>
QK_INLINE void for_vectors(int64_t count, Body body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, kLanes);
  if (index < count) body(index, count - index);
}

// Every lane combined, in every lane.
template <int kDistance = kLanes / 2, class Combine>
QK_INLINE Floats across_lanes(Floats x, Combine combine) {
  x = combine(x, exchange<kDistance>(x));
  if constexpr (kDistance > 1) x = across_lanes<kDistance / 2>(x, combine);
  return x;
}

QK_INLINE float sum_of(Floats x) {
  return first(across_lanes(x, [](Floats a, Floats b) { return a + b; }));
}

QK_INLINE float max_of(Floats x) {
  return first(across_lanes(x, [](Floats a, Floats b) { return max(a, b); }));
}

// Keeps an Epilogue's `extremes`. Read as integers, the largest signed bits are the highest float that is not negative,
// and the largest unsigned ones the lowest that is. A NaN passes every float of its sign.
class Extremes {
 public:
  QK_INLINE explicit Extremes(float* kept) : kept_(kept), high_(load_ints(kept)), low_(load_ints(kept + kLanes)) {}
  QK_INLINE ~Extremes() {
    store(kept_, as_floats(high_));
    store(kept_ + kLanes, as_floats(low_));
  }

  QK_INLINE void include(Floats x) {
    high_ = max(high_, as_ints(x));
    low_ = max_unsigned(low_, as_ints(x));
  }

 private:
  float* kept_;
  Ints high_, low_;
};

QK_INLINE Floats abs(Floats x) { return as_floats(as_ints(x) & splat(~kSignBit)); }
QK_INLINE Floats operator-(Floats x) { return as_floats(as_ints(x) ^ splat(kSignBit)); }

// Coefficients start with the constant.
template <class... Rest>
QK_INLINE Floats polynomial(Floats x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return fma(polynomial(x, rest...), x, splat(constant));
  }
}

// Adding this rounds a float to a whole n, and leaves the exponent field of 2^n in the low bits.
constexpr float kExponentBias = 0x1.8p23f + 127;

// e^x for x up to 88.7, within 2e-7 of its size. It is exactly 0 under -87.7. The polynomials here are minimax fits.
QK_INLINE Floats bounded_exp(Floats x) {
  x = max(splat(-88.0f), x);
  const Floats biased = fma(x, splat(1.44269504f), splat(kExponentBias)), whole = biased - splat(kExponentBias);
  const Floats rest = fma(whole, splat(2.12194440e-4f), fma(whole, splat(-0.693359375f), x));  // ln 2, in two parts
  return polynomial(rest, 1.0f, 0.999999707f, 0.499991491f, 0.166676365f, 0.0418979876f, 0.00829031782f) *
         as_floats(as_ints(biased) << 23);
}

QK_INLINE Floats exp(Floats x) { return bounded_exp(min(splat(88.7f), x)); }

// gain * 2^x for x up to 127, where `gain` is a constant power of two. It is exactly 0 under -126.5.
QK_INLINE Floats bounded_exp2(Floats x, float gain = 1) {
  x = max(splat(-127.0f), x);
  const Floats biased = x + splat(kExponentBias), rest = x - (biased - splat(kExponentBias));
  return polynomial(rest, gain, gain * 0.693146978f, gain * 0.24022242f, gain * 0.0555073376f, gain * 0.009671518f,
                    gain * 0.00132647425f) *
         as_floats(as_ints(biased) << 23);
}

template <Activation kKind>
QK_INLINE Floats activated(Floats x) {
  const Floats zero = splat(0.0f), one = splat(1.0f);
  if constexpr (kKind == Activation::relu) {
    return max(zero, x);
  } else if constexpr (kKind == Activation::gelu) {
    // max(x, 0) - |x| * (the normal tail beyond |x|). A fit of the tail's logarithm needs no division.
    const Floats size = min(splat(14.0f), abs(x));
    const Floats tail = bounded_exp2(polynomial(size, -1.0f, -1.1511338f, -0.458971019f, -0.0531561381f, 0.00792235987f,
                                                -0.000722887244f, 2.79811817e-05f));
    return max(zero, x) - size * tail;
  } else if constexpr (kKind == Activation::gelu_tanh) {
    // (1 + tanh(u)) / 2 is the sigmoid of 2u.
    return x / (one + exp(x * polynomial(x * x, -1.59576912f, -0.0713548163f)));
  } else if constexpr (kKind == Activation::silu) {
    return x / (one + exp(-x));
  } else if constexpr (kKind == Activation::quick_gelu) {
    return x / (one + exp(x * splat(-1.702f)));
  } else if constexpr (kKind == Activation::sigmoid) {
    return one / (one + exp(-x));
  } else if constexpr (kKind == Activation::tanh) {
    const Floats series = x * polynomial(x * x, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835);
    return if_less(abs(x), splat(0.3f), series, one - splat(2.0f) / (exp(x + x) + one));
  } else {
    return x;
  }
}

// Calls body.template operator()<kind>(), so that a loop is compiled for each function.
template <class Body>
QK_INLINE void with_activation(Activation kind, Body body) {
  switch (kind) {
    case Activation::none:
      return body.template operator()<Activation::none>();
    case Activation::relu:
      return body.template operator()<Activation::relu>();
    case Activation::gelu:
      return body.template operator()<Activation::gelu>();
    case Activation::gelu_tanh:
      return body.template operator()<Activation::gelu_tanh>();
    case Activation::silu:
      return body.template operator()<Activation::silu>();
    case Activation::tanh:
      return body.template operator()<Activation::tanh>();
    case Activation::sigmoid:
      return body.template operator()<Activation::sigmoid>();
    case Activation::quick_gelu:
      return body.template operator()<Activation::quick_gelu>();
  }
}

}  // namespace
}  // namespace qk
