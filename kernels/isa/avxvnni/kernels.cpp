// AVX2 with AVX-VNNI. Only the integer products differ from the plain AVX2 set.
#include "isa/avx2/vec.h"

#include "isa/generic/integer_tiles.h"

namespace qk {
namespace {

struct Dot {
  using Code = int8_t;
  static constexpr int32_t kOffset = 128;
  static QK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
#if defined(__GNUC__) && !defined(__clang__)
    // With the intrinsic, GCC copies each sum to another register and back. Without {vex} this is AVX-512's encoding.
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.v) : "x"(weights.v), "x"(inputs.v));
    return sum;
#else
    return {_mm256_dpbusd_avx_epi32(sum.v, weights.v, inputs.v)};
#endif
  }
};

constexpr IntegerKernels kInt8 = integer_kernels<Dot, 8>(), kInt4 = integer_kernels<Dot, 4>();

}  // namespace

extern const FloatKernels kAvx2Floats;
extern const KernelSet kAvxVnni{"avxvnni", &kAvx2Floats, &kInt8, &kInt4};

}  // namespace qk
