// Rows of 32-bit words to the columns of a panel.
#pragma once

#include "isa/generic/math.h"

namespace qk {
namespace {

// Taking evens and odds rotates the bits of an element's number by one, so enough turns swap its row and its column.
QK_INLINE void transpose_square(Floats (&rows)[kLanes]) {
  QK_UNROLL
  for (int width = kLanes; width > 1; width /= 2) {
    Floats turned[kLanes];
    QK_UNROLL
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      turned[pair] = evens(rows[2 * pair], rows[2 * pair + 1]);
      turned[kLanes / 2 + pair] = odds(rows[2 * pair], rows[2 * pair + 1]);
    }
    QK_UNROLL
    for (int row = 0; row < kLanes; ++row) rows[row] = turned[row];
  }
}

QK_NOINLINE void transpose(const void* const* rows, int64_t words, void* panel) {
  const auto place = [&](int64_t word, int column) { return static_cast<float*>(panel) + word * kPanelWidth + column; };
  const auto source = [&](int row, int64_t word) { return static_cast<const uint8_t*>(rows[row]) + 4 * word; };
  int64_t word = 0;
  for (; word + kLanes <= words; word += kLanes) {
    QK_ROLLED
    for (int first = 0; first < kPanelWidth; first += kLanes) {
      Floats square[kLanes];
      QK_UNROLL
      for (int row = 0; row < kLanes; ++row) {
        square[row] = as_floats(rows[first + row] ? load_ints(source(first + row, word)) : splat(0));
      }
      transpose_square(square);
      QK_UNROLL
      for (int row = 0; row < kLanes; ++row) store(place(word + row, first), square[row]);
    }
  }
  for (; word < words; ++word) {
    std::memset(place(word, 0), 0, 4 * kPanelWidth);
    QK_ROLLED
    for (int row = 0; row < kPanelWidth; ++row) {
      if (rows[row]) std::memcpy(place(word, row), source(row, word), 4);
    }
  }
}

}  // namespace
}  // namespace qk
