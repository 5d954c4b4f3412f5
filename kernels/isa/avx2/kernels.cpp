// AVX2.
#include "isa/avx2/vec.h"

#include "isa/generic/float_kernels.h"
#include "isa/generic/integer_tiles.h"

namespace qk {
namespace {

// vpmaddubsw saturates on full bytes, so these are multiplied as 16-bit pairs.
struct PairDot {
  using Code = int16_t;
  static constexpr int32_t kOffset = 128;
  static QK_INLINE Ints pair(Ints words, int which) {
    return which ? Ints{_mm256_srli_epi16(words.v, 8)} : words & splat(0x00FF00FF);
  }
  static QK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
    sum = sum + Ints{_mm256_madd_epi16(weights.v, inputs.v)};
    QK_PIN(sum.v);
    return sum;
  }
};

// Weights of at most 15 cannot saturate it.
struct NibbleDot {
  using Code = int8_t;
  static QK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
    sum = sum + Ints{_mm256_madd_epi16(_mm256_maddubs_epi16(weights.v, inputs.v), _mm256_set1_epi16(1))};
    QK_PIN(sum.v);
    return sum;
  }
};

constexpr IntegerKernels kInt8 = integer_kernels<PairDot, 8>(), kInt4 = integer_kernels<NibbleDot, 4>();

}  // namespace

extern const FloatKernels kAvx2Floats = float_kernels();
extern const KernelSet kAvx2{"avx2", &kAvx2Floats, &kInt8, &kInt4};

}  // namespace qk
