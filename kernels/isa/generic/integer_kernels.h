// The dispatch table of integer kernels over an instruction set's `Dot`, and the choice among its tiles.
#pragma once

#include "isa/generic/gather_codes.h"
#include "isa/generic/integer_tiles.h"
#include "isa/generic/quantize.h"
#include "isa/generic/quantize_group.h"

namespace qk {
namespace {

template <class Dot, int kBits>
struct IntegerTiles {
  template <int kRows, int kPanels>
  static void run(const Tile& tile, int first) {
    using Kernel = IntegerTile<Dot, kBits, kRows, kPanels>;
    if constexpr (!Kernel::kSplit) {  // `run_short` does not add a split group's excess
      if (Kernel::kNarrow && tile.span > kNarrowSpan) return Kernel::run(tile, first);
      if (tile.biased) return run_short<kRows, kPanels, true>(tile, first);
      // This gives the same bits as `run`, so only the height that does most of the work is compiled.
      if constexpr (kRows == kTileRows && kPanels == 1) {
        if (tile.blocks > 1 && !tile.half_scales && !tile.zero_points) return run_short<kRows, 1, false>(tile, first);
      }
    }
    Kernel::run(tile, first);
  }

  template <int kRows, int kPanels, bool kBiased>
  static void run_short(const Tile& tile, int first) {
    if constexpr (kRows > 6) {  // six rows already hide the multiply's latency, and leave registers for the float sums
      in_halves(tile, first, kRows,
                [](const Tile& half, int row, int) { run_short<kRows / 2, 1, kBiased>(half, row); });
    } else {
      IntegerTile<Dot, kBits, kRows, kPanels>::template run_short<kBiased>(tile, first);
    }
  }

  // One row leaves registers for more streams, and twelve are read a tenth faster than four.
  template <int kPanels = kTileRows>
  static void run_streams(const Tile& tile) {
    if (tile.streams == kPanels) return run<1, kPanels>(tile, 0);
    if constexpr (kPanels > 2) run_streams<kPanels - 1>(tile);
  }

  static void any_rows(const Tile& tile, int rows) {
    rows == 1 && tile.apart ? run_streams(tile) : tile_kernel<IntegerTiles>(tile, rows);
  }

  static Done whole(const Tile& tile, const Epilogue& ending) {
    if (tile.accumulate || tile.blocks > 1 || tile.half_scales || tile.zero_points || ending.rows < kGroupRows) {
      return Done::nothing;
    }
    if (!tile.column_sums) return whole<false>(tile, ending);
    const int32_t* zero_points = reinterpret_cast<const BlockHeader*>(tile.inputs)->zero_point;
    const bool alike = !std::memcmp(zero_points, zero_points + 1, (kGroupRows - 1) * sizeof *zero_points);
    return alike ? whole<true>(tile, ending) : Done::nothing;
  }

  template <bool kAffine>
  static Done whole(const Tile& tile, const Epilogue& ending) {
    using Kernel = IntegerTile<Dot, kBits, kTileRows, 1>;
    const bool simple = ending.activation == Activation::none || ending.activation == Activation::relu;
    const bool floats = !ending.gated && !ending.codes.out && !ending.codes.residual;
    const bool finishing = simple && floats && ending.columns == kPanelWidth && bool(ending.extremes) == kAffine;
    const auto kernel = !finishing        ? Kernel::template run_whole<kAffine, false, false>
                        : ending.residual ? Kernel::template run_whole<kAffine, true, true>
                                          : Kernel::template run_whole<kAffine, true, false>;
    if constexpr (kTileRows == kGroupRows) {
      kernel(tile, 0, ending);
    } else {
      Tile part = tile;
      for (int first = 0, unfetched = tile.ahead_lines; first < kGroupRows; first += kTileRows) {
        part.ahead_lines = unfetched * kTileRows / (kGroupRows - first);
        kernel(part, first, ending);
        part.ahead += part.ahead_lines * tile.span / kChunk * kCacheLine;
        unfetched -= part.ahead_lines;
      }
    }
    return finishing ? Done::all : Done::sums;
  }
};

template <class Dot, int kBits>
constexpr IntegerKernels integer_kernels() {
  using Code = typename Dot::Code;
  using Tiles = IntegerTiles<Dot, kBits>;
  IntegerKernels kernels{
      .code_bytes = sizeof(Code),
      .offset = 8,
      .most_streams = kTileRows,
      .quantize_row = quantize_row<Code>,
      .tile = Tiles::any_rows,
      .whole = nullptr,
      .add_offsets = add_offsets<Code>,
      .quantize_group = quantize_group<Code>,
      .quantize_spans = quantize_spans<Code>,
      .gather_codes = nullptr,
      .split_codes = nullptr,
  };
  if constexpr (kBits == 8) {
    kernels.offset = Dot::kOffset;
    kernels.whole = Tiles::whole;
    kernels.gather_codes = gather_codes<Dot>;
  }
  if constexpr (requires { &Dot::split; }) kernels.split_codes = Dot::split;
  return kernels;
}

}  // namespace
}  // namespace qk
