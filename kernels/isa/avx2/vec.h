// The vector type over AVX2, FMA and F16C. isa/portable/vec.h says what each function does.
#pragma once

#include <immintrin.h>

#include "isa/compiler.h"
#include "isa/table.h"

namespace qk {
namespace {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;  // 12 of 16 registers
constexpr bool kFused = true;

struct Floats {
  __m256 v;
};
struct Ints {
  __m256i v;
};

QK_INLINE __m128i narrowed(Ints x) {
  return _mm_packs_epi32(_mm256_castsi256_si128(x.v), _mm256_extracti128_si256(x.v, 1));
}

QK_INLINE Floats load(const float* from) { return {_mm256_loadu_ps(from)}; }
QK_INLINE Ints load_ints(const void* from) { return {_mm256_loadu_si256(static_cast<const __m256i*>(from))}; }
QK_INLINE Ints load(const int8_t* from) {
  return {_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)))};
}
QK_INLINE Floats load_halves(const void* from) {
  return {_mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)))};
}
QK_INLINE void store(float* to, Floats x) { _mm256_storeu_ps(to, x.v); }
QK_INLINE void store(int32_t* to, Ints x) { _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), x.v); }
QK_INLINE void store(int16_t* to, Ints x) { _mm_storeu_si128(reinterpret_cast<__m128i*>(to), narrowed(x)); }
QK_INLINE void store(int8_t* to, Ints x) {
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(narrowed(x), narrowed(x)));
}

QK_INLINE Floats splat(float x) { return {_mm256_set1_ps(x)}; }
QK_INLINE Ints splat(int32_t x) { return {_mm256_set1_epi32(x)}; }
QK_INLINE float first(Floats x) { return _mm256_cvtss_f32(x.v); }

QK_INLINE Floats operator+(Floats a, Floats b) { return {_mm256_add_ps(a.v, b.v)}; }
QK_INLINE Floats operator-(Floats a, Floats b) { return {_mm256_sub_ps(a.v, b.v)}; }
QK_INLINE Floats operator*(Floats a, Floats b) { return {_mm256_mul_ps(a.v, b.v)}; }
QK_INLINE Floats operator/(Floats a, Floats b) { return {_mm256_div_ps(a.v, b.v)}; }
QK_INLINE Floats fma(Floats a, Floats b, Floats c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }
QK_INLINE Floats min(Floats a, Floats b) { return {_mm256_min_ps(a.v, b.v)}; }
QK_INLINE Floats max(Floats a, Floats b) { return {_mm256_max_ps(a.v, b.v)}; }
QK_INLINE Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
  return {_mm256_blendv_ps(no.v, yes.v, _mm256_cmp_ps(a.v, b.v, _CMP_LT_OQ))};
}

QK_INLINE Ints operator+(Ints a, Ints b) { return {_mm256_add_epi32(a.v, b.v)}; }
QK_INLINE Ints operator-(Ints a, Ints b) { return {_mm256_sub_epi32(a.v, b.v)}; }
QK_INLINE Ints operator*(Ints a, Ints b) { return {_mm256_mullo_epi32(a.v, b.v)}; }
QK_INLINE Ints operator&(Ints a, Ints b) { return {_mm256_and_si256(a.v, b.v)}; }
QK_INLINE Ints operator^(Ints a, Ints b) { return {_mm256_xor_si256(a.v, b.v)}; }
QK_INLINE Ints operator<<(Ints a, int bits) { return {_mm256_slli_epi32(a.v, bits)}; }
QK_INLINE Ints operator>>(Ints a, int bits) { return {_mm256_srli_epi32(a.v, bits)}; }
QK_INLINE Ints max(Ints a, Ints b) { return {_mm256_max_epi32(a.v, b.v)}; }
QK_INLINE Ints max_unsigned(Ints a, Ints b) { return {_mm256_max_epu32(a.v, b.v)}; }

QK_INLINE Ints as_ints(Floats x) { return {_mm256_castps_si256(x.v)}; }
QK_INLINE Floats as_floats(Ints x) { return {_mm256_castsi256_ps(x.v)}; }
QK_INLINE Floats to_floats(Ints x) { return {_mm256_cvtepi32_ps(x.v)}; }
QK_INLINE Ints to_ints(Floats x) { return {_mm256_cvtps_epi32(x.v)}; }

// A shuffle stays within each half of a register, so its quarters come out as 0, 2, 1, 3.
QK_INLINE Floats in_order(__m256 x) { return {_mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(x), 0xD8))}; }
QK_INLINE Floats evens(Floats a, Floats b) { return in_order(_mm256_shuffle_ps(a.v, b.v, 0x88)); }
QK_INLINE Floats odds(Floats a, Floats b) { return in_order(_mm256_shuffle_ps(a.v, b.v, 0xDD)); }
template <int kDistance>
QK_INLINE Floats exchange(Floats x) {
  if constexpr (kDistance == 1) return {_mm256_permute_ps(x.v, 0xB1)};
  if constexpr (kDistance == 2) return {_mm256_permute_ps(x.v, 0x4E)};
  return {_mm256_permute2f128_ps(x.v, x.v, 1)};
}

// For isa/generic/x86_dots.h.
QK_INLINE Ints load_bytes_as_shorts(const uint8_t* from) {
  return {_mm256_cvtepu8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)))};
}
QK_INLINE Ints add_short_products(Ints sum, Ints a, Ints b) { return sum + Ints{_mm256_madd_epi16(a.v, b.v)}; }
QK_INLINE Ints add_byte_products(Ints sum, Ints a, Ints b) {
  return {_mm256_add_epi16(sum.v, _mm256_maddubs_epi16(a.v, b.v))};
}

}  // namespace
}  // namespace qk
