// 64-bit Arm with the dot product extension.
#include "isa/neondot/vec.h"

#include "isa/generic/float_kernels.h"
#include "isa/generic/integer_kernels.h"

namespace qk {
namespace {

// Both operands are signed. Int4 weights keep their offset of 8, since 0 to 15 read the same either way.
struct Dot {
  using Code = int8_t;
  static constexpr int32_t kOffset = 0;
  static QK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
    const int8x16_t left = vreinterpretq_s8_u32(weights.v), right = vreinterpretq_s8_u32(inputs.v);
    return from_signed(vdotq_s32(as_signed(sum), left, right));
  }
};

constexpr FloatKernels kFloats = float_kernels();
constexpr IntegerKernels kInt8 = integer_kernels<Dot, 8>(), kInt4 = integer_kernels<Dot, 4>();

}  // namespace

extern const KernelSet kNeonDot{"neondot", &kFloats, &kInt8, &kInt4};

}  // namespace qk
