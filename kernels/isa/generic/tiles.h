// What float and integer tiles share.
#pragma once

#include "isa/generic/math.h"

namespace qk {
namespace {

// The scales and zero points at the start of a panel's block.
struct BlockScales {
  QK_INLINE BlockScales(const Tile& tile, const uint8_t* block)
      : half(tile.half_scales),
        scales(block),
        zero_points(scales + kPanelWidth * (half ? 2 : 4)),
        codes(zero_points + (tile.zero_points ? kPanelWidth * 2 : 0)) {}

  QK_INLINE Floats scale(int vector) const {
    return half ? load_halves(scales + vector * kLanes * 2) : as_floats(load_ints(scales + vector * kVectorBytes));
  }
  QK_INLINE Floats zero_point(int vector) const { return load_halves(zero_points + vector * kLanes * 2); }

  bool half;
  const uint8_t *scales, *zero_points, *codes;
};

QK_INLINE void fetch_ahead(const uint8_t*& ahead, int lines) {
  QK_ROLLED
  for (; lines > 0; --lines, ahead += kCacheLine) QK_PREFETCH_L2(ahead);
}

// Covers `rows` rows from `first` with Kernel::run<n>. Heights of 7 and 9 to 11 are not worth their compile time.
template <class Kernel, int kMost, int kRows = kMost>
void cover_rows(const Tile& tile, int first, int rows) {
  if constexpr (kRows > 0) {
    if constexpr (kRows <= 6 || kRows % 4 == 0) {
      if (rows == kRows) return Kernel::template run<kRows>(tile, first);
    }
    cover_rows<Kernel, kMost, kRows - 1>(tile, first, rows);
  } else {
    cover_rows<Kernel, kMost>(tile, first, rows / 2);
    cover_rows<Kernel, kMost>(tile, first + rows / 2, rows - rows / 2);
  }
}

template <class Kernel, int kMost = kTileRows>
void tile_kernel(const Tile& tile, int rows) {
  cover_rows<Kernel, kMost>(tile, 0, rows);
}

}  // namespace
}  // namespace qk
