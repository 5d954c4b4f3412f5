// What the float and integer micro-kernels (tiles) share.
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

// Prefetches later weights and scattered lines, a little for each chunk.
class Fetcher {
 public:
  QK_INLINE explicit Fetcher(const Tile& tile) : at_(tile.ahead), lines_(tile.ahead_lines), list_(tile.scattered) {
    if (list_) next_ = list_->next, end_ = list_->end;
  }
  Fetcher(const Fetcher&) = delete;
  QK_INLINE ~Fetcher() {
    if (list_) list_->next = next_;
  }

  QK_INLINE void next(int chunks = 1) {
    QK_ROLLED
    for (int line = chunks * lines_; line > 0; --line, at_ += kCacheLine) fetch_line(at_);
    if (next_ == end_) return;
    const std::uintptr_t *stop = next_ + smaller(chunks * list_->each, end_ - next_), base = list_->base;
    QK_ROLLED
    do fetch_line(base + *next_);
    while (++next_ != stop);
  }

 private:
  std::uintptr_t at_;
  int lines_;
  Scattered* list_;
  const std::uintptr_t *next_ = nullptr, *end_ = nullptr;
};

// Streams are left to the processor's own prefetcher, which reaching further ahead than this disturbs.
template <int kBytes>
QK_INLINE void fetch_stream(const uint8_t* weights) {
  QK_UNROLL
  for (int at = 0; at < kBytes; at += kCacheLine) {
    QK_PREFETCH(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(weights) + 8 * kCacheLine + at));
  }
}

// How many panels the sums of so few rows leave registers for, beside the scales of float tiles.
constexpr int streams(int rows) { return int(smaller(4, kTileRows / rows)); }

// Calls run(tile, first row, rows) for each half of the rows, with half of the prefetching.
template <class Run>
QK_INLINE void in_halves(const Tile& tile, int first, int rows, Run run) {
  Tile half = tile;
  half.ahead_lines = tile.ahead_lines / 2;
  run(half, first, rows / 2);
  half.ahead += half.ahead_lines * tile.blocks * tile.span / kChunk * kCacheLine;
  half.ahead_lines = tile.ahead_lines - half.ahead_lines;
  run(half, first + rows / 2, rows - rows / 2);
}

// Covers `rows` rows from `first` with Tiles::run. Heights of 7 and 9 to 11 are not worth their compile time.
template <class Tiles, int kMost, int kRows = kMost>
void cover_rows(const Tile& tile, int first, int rows) {
  if constexpr (kRows > 0) {
    if constexpr (kRows <= kFewRows) {
      if (rows == kRows && tile.apart) return Tiles::template run<kRows, streams(kRows)>(tile, first);
    }
    if constexpr (kRows <= 6 || kRows % 4 == 0) {
      if (rows == kRows) return Tiles::template run<kRows, 1>(tile, first);
    }
    cover_rows<Tiles, kMost, kRows - 1>(tile, first, rows);
  } else {
    in_halves(tile, first, rows, cover_rows<Tiles, kMost>);
  }
}

template <class Tiles, int kMost = kTileRows>
void tile_kernel(const Tile& tile, int rows) {
  cover_rows<Tiles, kMost>(tile, 0, rows);
}

}  // namespace
}  // namespace qk
