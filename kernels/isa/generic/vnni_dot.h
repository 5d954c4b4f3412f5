// The int8 dot product on x86 with VNNI, for the vector type whose vec.h comes first.
#pragma once

#include "isa/generic/integer_kernels.h"

namespace qk {
namespace {

struct VnniDot {
  using Code = int8_t;
  static constexpr int32_t kOffset = 128;
  static QK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
#if defined(__GNUC__) && !defined(__clang__) && !defined(QK_SIMULATED)
    // With an intrinsic, GCC copies each sum to another register and back. Without {vex} this is AVX-512's encoding.
    if constexpr (kLanes == 8) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.v) : "x"(weights.v), "x"(inputs.v));
    if constexpr (kLanes == 16) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum.v) : "v"(weights.v), "v"(inputs.v));
    return sum;
#elif defined(QK_AVX512)
    return {_mm512_dpbusd_epi32(sum.v, weights.v, inputs.v)};
#else
    return {_mm256_dpbusd_avx_epi32(sum.v, weights.v, inputs.v)};
#endif
  }
};

constexpr IntegerKernels kInt8 = integer_kernels<VnniDot, 8>(), kInt4 = integer_kernels<VnniDot, 4>();

}  // namespace
}  // namespace qk
