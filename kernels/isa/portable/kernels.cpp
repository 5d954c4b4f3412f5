// Plain C++, for any CPU.
#include "isa/portable/vec.h"

#include "isa/generic/float_kernels.h"
#include "isa/generic/integer_tiles.h"

namespace qk {
namespace {

struct Dot {
  using Code = int8_t;
  static constexpr int32_t kOffset = 128;
  static Ints add(Ints sum, Ints weights, Ints inputs) {
    for (int shift = 0; shift < 32; shift += 8) {
      sum = sum + (weights >> shift & splat(255)) * splat(int32_t(int8_t(inputs.v[0] >> shift)));
    }
    return sum;
  }
};

constexpr FloatKernels kFloats = float_kernels();
constexpr IntegerKernels kInt8 = integer_kernels<Dot, 8>(), kInt4 = integer_kernels<Dot, 4>();

}  // namespace

extern const KernelSet kPortable{"portable", &kFloats, &kInt8, &kInt4};

}  // namespace qk
