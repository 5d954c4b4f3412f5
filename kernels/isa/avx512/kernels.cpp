// AVX-512 without VNNI.
#include "isa/avx512/vec.h"

#include "isa/generic/float_kernels.h"
#include "isa/generic/integer_tiles.h"

namespace qk {
namespace {

// vpmaddubsw saturates on full bytes, so these are multiplied as 16-bit pairs.
struct PairDot {
  using Code = int16_t;
  static constexpr int32_t kOffset = 128;
  static QK_INLINE Ints pairs(const uint8_t* bytes) {
    return {_mm512_cvtepu8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes)))};
  }
  static QK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
    QK_MULTIPLY_ADD("vpmaddwd", "vpaddd", _mm512_add_epi32(sum.v, _mm512_madd_epi16(weights.v, inputs.v)), sum.v,
                    weights.v, inputs.v);
    return sum;
  }
};

// Weights of at most 15 cannot saturate it.
struct NibbleDot {
  using Code = int8_t;
  static QK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
    QK_MULTIPLY_ADD("vpmaddubsw", "vpaddw", _mm512_add_epi16(sum.v, _mm512_maddubs_epi16(weights.v, inputs.v)), sum.v,
                    weights.v, inputs.v);
    return sum;
  }
  static QK_INLINE Ints widen(Ints sum) { return {_mm512_madd_epi16(sum.v, _mm512_set1_epi16(1))}; }
};

constexpr IntegerKernels kInt8 = integer_kernels<PairDot, 8>(), kInt4 = integer_kernels<NibbleDot, 4>();

}  // namespace

extern const FloatKernels kAvx512Floats = float_kernels();
extern const KernelSet kAvx512{"avx512", &kAvx512Floats, &kInt8, &kInt4};

}  // namespace qk
