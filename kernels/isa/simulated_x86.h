// AVX-512 and VNNI over AVX2, through SIMDe, so that `scripts/emulate` can test kernel sets that a CPU lacks.
// A build with QUANTKIT_SIMULATE_X86 includes this ahead of each such set.
#pragma once

#include <immintrin.h>

#include <cstring>

// Before the aliases are turned on, or it would declare the compiler's own vector types again.
#include <simde/x86/avx512/types.h>
#define SIMDE_X86_AVX512F_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512BW_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512VNNI_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

namespace qk::simulated {

// Lane by lane, from a vector of `From` to one of `To`.
template <class Result, class To, class From, class Vector>
inline Result converted(Vector x) {
  From from[sizeof x / sizeof(From)];
  To to[sizeof x / sizeof(From)];
  static_assert(sizeof to == sizeof(Result));
  std::memcpy(from, &x, sizeof x);
  for (size_t lane = 0; lane < sizeof x / sizeof(From); ++lane) to[lane] = To(from[lane]);
  Result result;
  std::memcpy(&result, to, sizeof to);
  return result;
}

// Each quarter of the result is `function` of that quarter of `x`.
template <class Result, class Quarter, class Vector, class Function>
inline Result by_quarters(Vector x, Function function) {
  Quarter from[4];
  std::memcpy(from, &x, sizeof x);
  const decltype(function(from, 0)) to[] = {function(from, 0), function(from, 1), function(from, 2), function(from, 3)};
  Result result;
  std::memcpy(&result, to, sizeof to);
  return result;
}

inline __m512 widened(__m256i x) {
  return by_quarters<__m512, long long>(x, [](auto from, int i) { return _mm_cvtph_ps(_mm_cvtsi64_si128(from[i])); });
}
inline __m512i rounded(__m512 x) {
  return by_quarters<__m512i, __m128>(x, [](auto from, int i) { return _mm_cvtps_epi32(from[i]); });
}
template <int kOrder>
inline __m512 permuted(__m512 x) {
  return by_quarters<__m512, __m128>(x, [](auto from, int i) { return _mm_permute_ps(from[i], kOrder); });
}

}  // namespace qk::simulated

// What SIMDe 0.7 lacks, or has no working alias for.
#undef _mm512_madd_epi16
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi16
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtss_f32
#undef _mm512_permute_ps
#undef _mm512_shuffle_f32x4
#define _mm512_cvtepi32_epi16 qk::simulated::converted<__m256i, int16_t, int32_t>
#define _mm512_cvtepi32_epi8 qk::simulated::converted<__m128i, int8_t, int32_t>
#define _mm512_cvtepi32_ps qk::simulated::converted<__m512, float, int32_t>
#define _mm512_cvtepi8_epi32 qk::simulated::converted<__m512i, int32_t, int8_t>
#define _mm512_cvtepu8_epi16 qk::simulated::converted<__m512i, int16_t, uint8_t>
#define _mm512_cvtph_ps qk::simulated::widened
#define _mm512_cvtps_epi32 qk::simulated::rounded
#define _mm512_cvtss_f32(x) (x)[0]
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_permute_ps(x, order) qk::simulated::permuted<order>(x)
#define _mm512_shuffle_f32x4 simde_mm512_shuffle_f32x4
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
