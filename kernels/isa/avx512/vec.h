// The vector type over AVX-512 F, BW, DQ and VL. isa/portable/vec.h says what each function does.
#pragma once

#include <immintrin.h>

#include "isa/compiler.h"
#include "isa/table.h"

#define QK_AVX512

namespace qk {
namespace {

constexpr int kLanes = 16;
constexpr int kTileRows = 12;  // 24 of 32 registers
constexpr bool kFused = true;

struct Floats {
  __m512 v;
};
struct Ints {
  __m512i v;
};

QK_INLINE Floats load(const float* from) { return {_mm512_loadu_ps(from)}; }
QK_INLINE Ints load_ints(const void* from) { return {_mm512_loadu_si512(from)}; }
QK_INLINE Ints load(const int8_t* from) {
  return {_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)))};
}
QK_INLINE Floats load_halves(const void* from) {
  return {_mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)))};
}
QK_INLINE void store(float* to, Floats x) { _mm512_storeu_ps(to, x.v); }
QK_INLINE void store(int32_t* to, Ints x) { _mm512_storeu_si512(to, x.v); }
QK_INLINE void store(int16_t* to, Ints x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtepi32_epi16(x.v));
}
QK_INLINE void store(int8_t* to, Ints x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(x.v));
}

QK_INLINE Floats splat(float x) { return {_mm512_set1_ps(x)}; }
QK_INLINE Ints splat(int32_t x) { return {_mm512_set1_epi32(x)}; }
QK_INLINE float first(Floats x) { return _mm512_cvtss_f32(x.v); }

QK_INLINE Floats operator+(Floats a, Floats b) { return {_mm512_add_ps(a.v, b.v)}; }
QK_INLINE Floats operator-(Floats a, Floats b) { return {_mm512_sub_ps(a.v, b.v)}; }
QK_INLINE Floats operator*(Floats a, Floats b) { return {_mm512_mul_ps(a.v, b.v)}; }
QK_INLINE Floats operator/(Floats a, Floats b) { return {_mm512_div_ps(a.v, b.v)}; }
QK_INLINE Floats fma(Floats a, Floats b, Floats c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
QK_INLINE Floats min(Floats a, Floats b) { return {_mm512_min_ps(a.v, b.v)}; }
QK_INLINE Floats max(Floats a, Floats b) { return {_mm512_max_ps(a.v, b.v)}; }
QK_INLINE Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
  return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ), no.v, yes.v)};
}

QK_INLINE Ints operator+(Ints a, Ints b) { return {_mm512_add_epi32(a.v, b.v)}; }
QK_INLINE Ints operator-(Ints a, Ints b) { return {_mm512_sub_epi32(a.v, b.v)}; }
QK_INLINE Ints operator*(Ints a, Ints b) { return {_mm512_mullo_epi32(a.v, b.v)}; }
QK_INLINE Ints operator&(Ints a, Ints b) { return {_mm512_and_si512(a.v, b.v)}; }
QK_INLINE Ints operator^(Ints a, Ints b) { return {_mm512_xor_si512(a.v, b.v)}; }
QK_INLINE Ints operator<<(Ints a, int bits) { return {_mm512_slli_epi32(a.v, bits)}; }
QK_INLINE Ints operator>>(Ints a, int bits) { return {_mm512_srli_epi32(a.v, bits)}; }
QK_INLINE Ints max(Ints a, Ints b) { return {_mm512_max_epi32(a.v, b.v)}; }
QK_INLINE Ints max_unsigned(Ints a, Ints b) { return {_mm512_max_epu32(a.v, b.v)}; }

QK_INLINE Ints as_ints(Floats x) { return {_mm512_castps_si512(x.v)}; }
QK_INLINE Floats as_floats(Ints x) { return {_mm512_castsi512_ps(x.v)}; }
QK_INLINE Floats to_floats(Ints x) { return {_mm512_cvtepi32_ps(x.v)}; }
QK_INLINE Ints to_ints(Floats x) { return {_mm512_cvtps_epi32(x.v)}; }

QK_INLINE Floats evens(Floats a, Floats b) {
  const __m512i lanes = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  return {_mm512_permutex2var_ps(a.v, lanes, b.v)};
}
QK_INLINE Floats odds(Floats a, Floats b) {
  const __m512i lanes = _mm512_setr_epi32(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
  return {_mm512_permutex2var_ps(a.v, lanes, b.v)};
}
template <int kDistance>
QK_INLINE Floats exchange(Floats x) {
  if constexpr (kDistance == 1) return {_mm512_permute_ps(x.v, 0xB1)};
  if constexpr (kDistance == 2) return {_mm512_permute_ps(x.v, 0x4E)};
  if constexpr (kDistance == 4) return {_mm512_shuffle_f32x4(x.v, x.v, 0xB1)};
  return {_mm512_shuffle_f32x4(x.v, x.v, 0x4E)};
}

// For isa/generic/x86_dots.h.
QK_INLINE Ints load_bytes_as_shorts(const uint8_t* from) {
  return {_mm512_cvtepu8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)))};
}
QK_INLINE Ints add_short_products(Ints sum, Ints a, Ints b) { return sum + Ints{_mm512_madd_epi16(a.v, b.v)}; }
QK_INLINE Ints add_byte_products(Ints sum, Ints a, Ints b) {
  return {_mm512_add_epi16(sum.v, _mm512_maddubs_epi16(a.v, b.v))};
}

}  // namespace
}  // namespace qk
