// A group of a convolution's rows, from pixels that the layer before it quantized.
#pragma once

#include "isa/generic/math.h"

namespace qk {
namespace {

// Each row's sum of codes, as their dot product with ones.
template <class Dot>
QK_INLINE void sum_rows(const uint8_t* codes, int64_t span, int32_t (&sums)[kGroupRows]) {
  constexpr int kCodeBytes = sizeof(typename Dot::Code), kRowWords = kChunk * kCodeBytes / 4;
  constexpr int kVectors = kGroupRows * kRowWords / kLanes;
  const Ints ones = splat(kCodeBytes == 1 ? 0x01010101 : 0x00010001);
  Ints totals[kVectors];
  for (Ints& total : totals) total = splat(0);
  for (; span > 0; span -= kChunk) {
    QK_UNROLL
    for (int vector = 0; vector < kVectors; ++vector, codes += kVectorBytes) {
      totals[vector] = Dot::add(totals[vector], ones, load_ints(codes));
    }
  }
  int32_t words[kGroupRows][kRowWords];
  std::memcpy(words, totals, sizeof words);
  for (int row = 0; row < kGroupRows; ++row) {
    sums[row] = 0;
    for (const int32_t word : words[row]) sums[row] += word;
  }
}

template <class Dot>
void gather_codes(const ActivationQuant& given, const int8_t* const* pixels, int64_t taps, int64_t channels,
                  uint8_t* group) {
  using Code = typename Dot::Code;
  const ActivationQuant how = given;
  Code* __restrict to = reinterpret_cast<Code*>(group + how.header_bytes);
  for (; taps > 0; --taps, pixels += kGroupRows) {
    const int8_t* rows[kGroupRows];
    std::memcpy(rows, pixels, sizeof rows);
    for (int64_t at = 0; at < channels; at += kChunk) {
      QK_UNROLL
      for (int row = 0; row < kGroupRows; ++row, to += kChunk) {
        if constexpr (sizeof(Code) == 1) {
          std::memcpy(to, rows[row] + at, kChunk);
        } else {
          Dot::copy_chunk(rows[row] + at, to);
        }
      }
    }
  }
  int32_t sums[kGroupRows];
  sum_rows<Dot>(group + how.header_bytes, how.span, sums);
  auto* header = reinterpret_cast<BlockHeader*>(group);
  for (int row = 0; row < kGroupRows; ++row) {
    header->start[row] = int32_t(uint32_t(how.start_bias) - uint32_t(how.offset) * uint32_t(sums[row]));
    header->scale[row] = how.scale;
  }
  for (int row = 0; how.header_bytes == sizeof(BlockHeader) && row < kGroupRows; ++row) {
    header->sum[row] = sums[row];
    header->zero_point[row] = how.zero_point;
  }
}

}  // namespace
}  // namespace qk
