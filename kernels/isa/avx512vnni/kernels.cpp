// AVX-512 with VNNI. Only the integer products differ from the plain AVX-512 set.
#include "isa/avx512/vec.h"

#include "isa/generic/integer_tiles.h"

namespace qk {
namespace {

struct Dot {
  using Code = int8_t;
  static constexpr int32_t kOffset = 128;
  static QK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
#if defined(__GNUC__) && !defined(__clang__)
    // With the intrinsic, GCC copies each sum to another register and back.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum.v) : "v"(weights.v), "v"(inputs.v));
    return sum;
#else
    return {_mm512_dpbusd_epi32(sum.v, weights.v, inputs.v)};
#endif
  }
};

constexpr IntegerKernels kInt8 = integer_kernels<Dot, 8>(), kInt4 = integer_kernels<Dot, 4>();

}  // namespace

extern const FloatKernels kAvx512Floats;
extern const KernelSet kAvx512Vnni{"avx512vnni", &kAvx512Floats, &kInt8, &kInt4};

}  // namespace qk
