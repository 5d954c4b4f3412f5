// Makes a group of int8 codes safe for vpmaddubsw, which can saturate where a pair adds up to more than 128 in size.
//
// Few pairs do, where a row has one scale. Such a pair's word is clamped, and what that took away is listed as an
// `Excess`, which tiles multiply after the row. So the sums stay exact.
#pragma once

#include <immintrin.h>

#include <bit>

#include "isa/generic/tiles.h"

namespace qk {
namespace {

constexpr int kSafeCode = 64, kChunkWords = kChunk / 4;

// Adds `shift` to the codes of two rows' chunks. A word that would then be unsafe is left, and gets a bit in the
// result.
QK_INLINE uint64_t shift_safe_words(int8_t* codes, int shift) {
  auto* place = reinterpret_cast<__m256i*>(codes);
  const __m256i given = _mm256_loadu_si256(place);
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), given);
  const __m256i sizes = _mm256_abs_epi16(_mm256_add_epi16(pairs, _mm256_set1_epi16(int16_t(2 * shift))));
  const __m256i unsafe = _mm256_or_si256(_mm256_cmpgt_epi16(sizes, _mm256_set1_epi16(2 * kSafeCode)),
                                         _mm256_cmpgt_epi8(given, _mm256_set1_epi8(char(127 - shift))));
  const __m256i safe = _mm256_cmpeq_epi32(unsafe, _mm256_setzero_si256());
  if (shift) _mm256_storeu_si256(place, _mm256_add_epi8(given, _mm256_and_si256(safe, _mm256_set1_epi8(char(shift)))));
  return uint8_t(~_mm256_movemask_ps(_mm256_castsi256_ps(safe)));
}

// Takes a safe word out of four codes that are held as 16 bits.
QK_INLINE int32_t take_safe_word(__m128i& rest) {
  const __m128i part = _mm_min_epi16(_mm_max_epi16(rest, _mm_set1_epi16(-kSafeCode)), _mm_set1_epi16(kSafeCode));
  rest = _mm_sub_epi16(rest, part);
  return _mm_cvtsi128_si32(_mm_packs_epi16(part, part));
}

QK_INLINE void clear_entries(Excess* entries) {
  for (int row = 0; row < kGroupRows; ++row) entries[row] = {.step = -1, .codes = 0};
}

// After a ReLU, most affine codes are near -128. Raising them, and their zero point too, makes their pairs safe.
int shift_zero_points(const ActivationQuant& how, BlockHeader& header, int rows) {
  const int shift = how.affine && header.zero_point[0] < 0 ? int(smaller(kSafeCode, -(header.zero_point[0] / 2))) : 0;
  const uint32_t added = uint32_t(shift * how.span);  // unsigned, since a start may wrap around
  for (int row = 0; shift && row < rows; ++row) {
    header.start[row] = int32_t(uint32_t(header.start[row]) - uint32_t(how.offset) * added);
    header.sum[row] = int32_t(uint32_t(header.sum[row]) + added);
    header.zero_point[row] = int32_t(uint32_t(header.zero_point[row]) + shift);
  }
  return shift;
}

void split_codes(const ActivationQuant& given, uint8_t* group, int rows) {
  const ActivationQuant how = given;
  const int shift = shift_zero_points(how, *reinterpret_cast<BlockHeader*>(group), rows);
  auto* codes = reinterpret_cast<int8_t*>(group + how.header_bytes);
  auto* list = reinterpret_cast<ExcessList*>(codes + how.span * kGroupRows);
  auto* entries = reinterpret_cast<Excess*>(list + 1);
  int32_t counts[kGroupRows]{}, most = 0;
  for (int64_t step = -how.span / 4; step < 0; step += kChunkWords, codes += kGroupRows * kChunk) {
    uint64_t unsafe = 0;
    for (int row = 0; row < rows; row += 2)
      unsafe |= shift_safe_words(codes + row * kChunk, shift) << row * kChunkWords;
    for (unsafe &= (uint64_t(1) << rows * kChunkWords) - 1; unsafe; unsafe &= unsafe - 1) {
      const int word = std::countr_zero(unsafe), row = word / kChunkWords;
      int32_t bytes;
      std::memcpy(&bytes, codes + 4 * word, 4);
      __m128i rest = _mm_add_epi16(_mm_cvtepi8_epi16(_mm_cvtsi32_si128(bytes)), _mm_set1_epi16(int16_t(shift)));
      bytes = take_safe_word(rest);
      std::memcpy(codes + 4 * word, &bytes, 4);
      do {
        if (counts[row] == most) clear_entries(entries + most++ * kGroupRows);
        entries[counts[row]++ * kGroupRows + row] = {int32_t(step + word % kChunkWords), take_safe_word(rest)};
      } while (_mm_cvtsi128_si64(rest));
    }
  }
  std::memcpy(list->counts, counts, sizeof counts);
}

}  // namespace
}  // namespace qk
