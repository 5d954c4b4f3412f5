// Products of integer codes, over an instruction set's `Dot`:
//
//   Code                           an input's code in a group: int8_t, or int16_t where weights go two at a time
//   kOffset                        added to 8-bit weights: 128 where the instruction takes them unsigned, else 0
//   add(sum, weights, inputs)      adds to each lane the exact products of its weights with a broadcast word of inputs
//   pair(words, which)             for int16_t: the even (0) or odd (1) bytes of the words, widened
#pragma once

#include "isa/generic/group_rounding.h"
#include "isa/generic/rounding.h"
#include "isa/generic/tiles.h"

namespace qk {
namespace {

QK_INLINE Ints splat_word(const uint8_t* from) {
  int32_t word;
  std::memcpy(&word, from, sizeof word);
  return splat(word);
}

template <class Dot, int kBits>
struct IntegerTile {
  static constexpr int kCodeBytes = sizeof(typename Dot::Code);
  static constexpr int kRowBytes = kChunk * kCodeBytes;
  static constexpr int kStepBytes = kVectorBytes * kBits / 4;

  static QK_INLINE Ints weights(const uint8_t* step, int vector, int part) {
    if constexpr (kBits == 4) {
      return (vector ? load_ints(step) >> 4 : load_ints(step)) & splat(0x0F0F0F0F);
    } else if constexpr (kCodeBytes == 2) {
      return Dot::pair(load_ints(step + vector * kVectorBytes), part);
    } else {
      return load_ints(step + vector * kVectorBytes);
    }
  }

  // Four inputs of each row.
  template <int kRows>
  static QK_INLINE void step(Ints (&sums)[kRows][2], const uint8_t* x, const uint8_t* w) {
    QK_UNROLL
    for (int part = 0; part < kCodeBytes; ++part) {
      const Ints left = weights(w, 0, part), right = weights(w, 1, part);
      QK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Ints inputs = splat_word(x + row * kRowBytes + 4 * part);
        sums[row][0] = Dot::add(sums[row][0], left, inputs);
        sums[row][1] = Dot::add(sums[row][1], right, inputs);
      }
    }
  }

  template <int kRows>
  static QK_INLINE void scale_biased(Ints (&sums)[kRows][2], const BlockScales& block, const float* scales,
                                     float* out) {
    QK_UNROLL
    for (int vector = 0; vector < 2; ++vector) {
      // An f16 scale times the bias is exact, so one fused operation both removes the bias and scales the sum.
      const Floats scale = load_halves(block.scales + vector * kLanes * 2), bias = scale * splat(-0x1.8p23f);
      QK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Floats biased = as_floats(sums[row][vector]);
        const Floats scaled = kFused ? fma(biased, scale, bias) : (biased - splat(0x1.8p23f)) * scale;
        float* at = out + row * kPanelWidth + vector * kLanes;
        store(at, fma(scaled, splat(scales[row]), load(at)));
      }
    }
  }

  template <int kRows>
  static QK_INLINE void scale_plain(Ints (&sums)[kRows][2], const BlockScales& block, const float* scales, float* out) {
    QK_UNROLL
    for (int vector = 0; vector < 2; ++vector) {
      const Floats scale = block.scale(vector);
      QK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        float* at = out + row * kPanelWidth + vector * kLanes;
        store(at, fma(to_floats(sums[row][vector]) * splat(scales[row]), scale, load(at)));
      }
    }
  }

  template <int kRows>
  static QK_INLINE void subtract(Ints (&sums)[kRows][2], int vector, Ints by_column, const int32_t* by_row) {
    QK_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row][vector] = sums[row][vector] - by_column * splat(by_row[row]);
  }

  // The integer sums fill the registers, so the float ones stay in memory: a load and a store for each block.
  template <int kRows>
  static QK_NOINLINE void run(const Tile& given, int first) {
    const Tile tile = given;
    float* out = tile.sums + first * kPanelWidth;
    if (!tile.accumulate) {
      QK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        store(out + row * kPanelWidth, splat(0.0f));
        store(out + row * kPanelWidth + kLanes, splat(0.0f));
      }
    }
    const uint8_t *x = tile.inputs + first * kRowBytes, *w = tile.weights, *ahead = tile.ahead;
    const int ahead_lines = first ? 0 : tile.ahead_lines;
    for (int64_t blocks = tile.blocks; blocks > 0; --blocks) {
      const auto* header = reinterpret_cast<const int32_t*>(x - first * kRowBytes) + first;
      const BlockScales block(tile, w);
      x += tile.header_bytes;
      w = block.codes;
      Ints sums[kRows][2];
      QK_UNROLL
      for (int row = 0; row < kRows; ++row) sums[row][0] = sums[row][1] = splat(header[row]);
      const uint8_t* end = x + tile.span * kGroupRows * kCodeBytes;
      do {
        fetch_ahead(ahead, ahead_lines);
        QK_UNROLL
        for (int quarter = 0; quarter < 4; ++quarter)
          step(sums, x + 4 * kCodeBytes * quarter, w + kStepBytes * quarter);
        x += kGroupRows * kRowBytes;
        w += 4 * kStepBytes;
      } while (x != end);
      const auto* scales = reinterpret_cast<const float*>(header + offsetof(BlockHeader, scale) / 4);
      if (tile.biased) {
        scale_biased(sums, block, scales, out);
        continue;
      }
      QK_UNROLL
      for (int vector = 0; vector < 2; ++vector) {
        if (tile.zero_points) {
          subtract(sums, vector, to_ints(block.zero_point(vector)), header + offsetof(BlockHeader, sum) / 4);
        }
        if (tile.column_sums) {
          const Ints column_sums = load_ints(tile.column_sums + vector * kLanes);
          subtract(sums, vector, column_sums, header + offsetof(BlockHeader, zero_point) / 4);
        }
      }
      scale_plain(sums, block, scales, out);
    }
  }
};

template <class Dot, int kBits>
constexpr IntegerKernels integer_kernels() {
  using Code = typename Dot::Code;
  int32_t offset = 8;
  if constexpr (kBits == 8) offset = Dot::kOffset;
  return {sizeof(Code),     offset, sizeof(Code) == 2, round_row<Code>, tile_kernel<IntegerTile<Dot, kBits>>,
          round_group<Code>};
}

}  // namespace
}  // namespace qk
