// Integer dot products on x86 without VNNI, for the vector type whose vec.h comes first.
#pragma once

#include "isa/generic/integer_kernels.h"
#include "isa/generic/split_codes.h"

// Given intrinsics, GCC reorders a tile's sums until they spill. On Zen 3, this order also keeps the additions off the
// multipliers' pipes most often.
#if defined(__GNUC__) && !defined(__clang__) && !defined(QK_SIMULATED)
#define QK_ASSEMBLY
#define QK_ADD_BOTH(multiply, add, by_intrinsics)                                                 \
  Ints product;                                                                                   \
  __asm__(multiply " %3, %4, %2\n" multiply " %3, %5, %3\n" add " %3, %1, %1\n" add " %2, %0, %0" \
          : "+v"(sums[0].v), "+v"(sums[1].v), "=&v"(product.v), "+&v"(inputs.v)                   \
          : "v"(left.v), "v"(right.v))
#else
#define QK_ADD_BOTH(multiply, add, by_intrinsics) \
  sums[0] = by_intrinsics(sums[0], left, inputs); \
  sums[1] = by_intrinsics(sums[1], right, inputs)
#endif

namespace qk {
namespace {

// vpmaddubsw can saturate on full bytes, so these are multiplied as 16-bit pairs.
struct PairDot {
  using Code = int16_t;
  static constexpr int32_t kOffset = 128;
  static QK_INLINE Ints pairs(const uint8_t* bytes) { return load_bytes_as_shorts(bytes); }
  static QK_INLINE void copy_chunk(const int8_t* from, Code* to) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_cvtepi8_epi16(bytes));
  }
  static QK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) { return add_short_products(sum, weights, inputs); }
  static QK_INLINE void add_both(Ints* sums, Ints left, Ints right, Ints inputs) {
    QK_ADD_BOTH("vpmaddwd", "vpaddd", add_short_products);
  }
};

// With three instructions where PairDot has four, for groups that were split so that it cannot saturate.
struct SplitDot {
  using Code = int8_t;
  static constexpr int32_t kOffset = 128;
  static constexpr auto split = split_codes;
  static QK_INLINE Ints add(Ints sum, Ints weights, Ints inputs) {
    return add_short_products(sum, add_byte_products(splat(0), weights, inputs), splat(0x00010001));
  }
  static QK_INLINE void add_both(Ints* sums, Ints left, Ints right, Ints inputs) {
#ifdef QK_ASSEMBLY
    // No register is left for the ones.
    constexpr int64_t k = 0x0001000100010001;
    alignas(kCacheLine) static constexpr int64_t kOnes[kMostLanes / 2] = {k, k, k, k, k, k, k, k};
    Ints product;
    __asm__(
        "vpmaddubsw %3, %4, %2\nvpmaddubsw %3, %5, %3\nvpmaddwd %6, %2, %2\nvpmaddwd %6, %3, %3\n"
        "vpaddd %2, %0, %0\nvpaddd %3, %1, %1"
        : "+v"(sums[0].v), "+v"(sums[1].v), "=&v"(product.v), "+&v"(inputs.v)
        : "v"(left.v), "v"(right.v), "m"(kOnes));
#else
    sums[0] = add(sums[0], left, inputs);
    sums[1] = add(sums[1], right, inputs);
#endif
  }
};

// Weights of at most 15 cannot saturate it.
struct NibbleDot {
  using Code = int8_t;
  static QK_INLINE void add_both(Ints* sums, Ints left, Ints right, Ints inputs) {
    QK_ADD_BOTH("vpmaddubsw", "vpaddw", add_byte_products);
  }
  static QK_INLINE Ints widen(Ints sum) { return add_short_products(splat(0), sum, splat(0x00010001)); }
};

constexpr IntegerKernels kInt8 = integer_kernels<PairDot, 8>(), kInt4 = integer_kernels<NibbleDot, 4>();
constexpr IntegerKernels kSplitInt8 = integer_kernels<SplitDot, 8>();

}  // namespace
}  // namespace qk
