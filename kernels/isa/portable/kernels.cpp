// Plain C++, for any CPU.
#include "isa/portable/vec.h"

#include "isa/generic/float_kernels.h"
#include "isa/generic/integer_kernels.h"

namespace qk {
namespace {

using Shorts = Lanes<int16_t>;

// A weight times an input fits 16 bits. These are the products of the even bytes, and those of the odd ones.
inline Shorts even_products(Ints weights, Ints inputs) {
  return lanes_of<int16_t>(weights & splat(0x00FF00FF)) *
         (lanes_of<int16_t>(from_lanes(lanes_of<uint16_t>(inputs) << 8)) >> 8);
}
inline Shorts odd_products(Ints weights, Ints inputs) {
  return lanes_of<int16_t>(from_lanes(lanes_of<uint16_t>(weights) >> 8)) * (lanes_of<int16_t>(inputs) >> 8);
}

inline Ints pair_sums(Ints shorts) {
  return from_lanes((lanes_of<int32_t>(shorts << 16) >> 16) + (lanes_of<int32_t>(shorts) >> 16));
}

struct Dot {
  using Code = int8_t;
  static constexpr int32_t kOffset = 128;
  static QK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
    return sum + pair_sums(from_lanes(even_products(weights, inputs))) +
           pair_sums(from_lanes(odd_products(weights, inputs)));
  }
};

struct NibbleDot {
  using Code = int8_t;
  static QK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
    return from_lanes(lanes_of<int16_t>(sum) + even_products(weights, inputs) + odd_products(weights, inputs));
  }
  static QK_INLINE Ints widen(Ints sum) { return pair_sums(sum); }
};

constexpr FloatKernels kFloats = float_kernels();
constexpr IntegerKernels kInt8 = integer_kernels<Dot, 8>(), kInt4 = integer_kernels<NibbleDot, 4>();

}  // namespace

extern const KernelSet kPortable{"portable", &kFloats, &kInt8, &kInt4};

}  // namespace qk
