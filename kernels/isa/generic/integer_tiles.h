// The W8A8 and W4A8 micro-kernels, over an instruction set's `Dot`:
//
//   Code                       an input's code in a group: int8_t, or int16_t where weights go two at a time
//   kOffset                    added to 8-bit weights: 128 where the instruction takes them unsigned, else 0
//   add(sum, weights, inputs)  adds to each lane the exact products of its weights with its word of inputs
//   add_both                   does the same for both vectors of a row, and tiles then use it in place of `add`
//   pairs(bytes)               for int16_t: half a vector of unsigned bytes, widened
//   copy_chunk(from, to)       for int16_t: a chunk of int8 codes, widened
//   widen(sum)                 where `add` keeps two 16-bit sums a lane, good for kNarrowSpan inputs: their total
//   split(how, group, rows)    where `add` is exact only for groups that were split: see split_codes.h
#pragma once

#include "isa/generic/tiles.h"

namespace qk {
namespace {

// 16 products of at most 15 * 128 fit in 16 bits.
constexpr int kNarrowSpan = 32;
// Where a row's entries lie in a BlockHeader, in words from its `start`.
constexpr int kScales = offsetof(BlockHeader, scale) / 4, kZeroPoints = offsetof(BlockHeader, zero_point) / 4;

QK_INLINE Ints splat_word(const uint8_t* from) {
  int32_t word;
  std::memcpy(&word, from, sizeof word);
  return splat(word);
}

// Adds a block's sums of products to the float sums, for any kind of scale. `header` is at the first row's entry.
QK_NOINLINE void scale_block(const Tile& tile, const uint8_t* block, const int32_t* header, const int32_t* sums,
                             int rows, bool accumulate, float* out) {
  const BlockScales weights(tile, block);
  const auto* scales = reinterpret_cast<const float*>(header + kScales);
  const int32_t* row_sums = header + offsetof(BlockHeader, sum) / 4;
  const int32_t* zero_points = header + kZeroPoints;
  const auto each_row = [&](bool weight_points, bool input_points) QK_LAMBDA {
    const Floats scale[2] = {weights.scale(0), weights.scale(1)};
    const int32_t bias = tile.biased ? kFloatBias : 0;
    Ints points[2]{}, columns[2]{};
    for (int vector = 0; vector < 2; ++vector) {
      if (weight_points) points[vector] = to_ints(weights.zero_point(vector));
      if (input_points) columns[vector] = load_ints(tile.column_sums + vector * kLanes);
    }
    for (int row = 0; row < rows; ++row, sums += kPanelWidth, out += kPanelWidth) {
      const Ints start = splat(header[row]) - splat(bias);
      const Floats row_scale = splat(scales[row]);
      QK_UNROLL
      for (int vector = 0; vector < 2; ++vector) {
        Ints sum = load_ints(sums + vector * kLanes) + start;
        if (weight_points) sum = sum - points[vector] * splat(row_sums[row]);
        if (input_points) sum = sum - columns[vector] * splat(zero_points[row]);
        const Floats before = accumulate ? load(out + vector * kLanes) : splat(0.0f);
        store(out + vector * kLanes, fma(to_floats(sum) * row_scale, scale[vector], before));
      }
    }
  };
  if (tile.zero_points) return each_row(true, tile.column_sums);
  tile.column_sums ? each_row(false, true) : each_row(false, false);
}

template <class Code, int kRows>
QK_INLINE void add_row_offsets(const ActivationQuant& how, const uint8_t* group, const float* offsets, int first,
                               float* sums) {
  const int64_t block_bytes = how.header_bytes + how.span * kGroupRows * int64_t(sizeof(Code));
  Floats held[2 * kRows];
  sums += first * kPanelWidth;
  for (int sum = 0; sum < 2 * kRows; ++sum) held[sum] = load(sums + sum * kLanes);
  for (int64_t block = 0; block < how.blocks; ++block, group += block_bytes, offsets += kPanelWidth) {
    const auto* header = reinterpret_cast<const BlockHeader*>(group);
    QK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats total = to_floats(splat(header->sum[first + row])) * splat(header->scale[first + row]);
      held[2 * row] = fma(total, load(offsets), held[2 * row]);
      held[2 * row + 1] = fma(total, load(offsets + kLanes), held[2 * row + 1]);
    }
  }
  for (int sum = 0; sum < 2 * kRows; ++sum) store(sums + sum * kLanes, held[sum]);
}

template <class Code>
void add_offsets(const ActivationQuant& how, const uint8_t* group, const float* offsets, int rows, float* sums) {
  int row = 0;
  for (; row + 4 <= rows; row += 4) add_row_offsets<Code, 4>(how, group, offsets, row, sums);
  for (; row < rows; ++row) add_row_offsets<Code, 1>(how, group, offsets, row, sums);
}

QK_NOINLINE void clear_rows(float* out, int rows) {
  for (; rows > 0; --rows, out += kPanelWidth) {
    QK_OPAQUE(out);  // or this becomes a call of memset
    store(out, splat(0.0f));
    store(out + kLanes, splat(0.0f));
  }
}

template <class Dot, int kBits, int kRows, int kPanels>
class IntegerTile {
 public:
  static constexpr bool kNarrow = requires { &Dot::widen; };
  static constexpr bool kSplit = requires { &Dot::split; };

  static QK_NOINLINE void run(const Tile& tile, int first) {
    const int64_t scale_bytes = BlockScales(tile, tile.weights).codes - tile.weights;
    Cursor at{tile.inputs + first * kRowBytes, tile.weights, tile.apart, Fetcher(tile)};
    alignas(kCacheLine) int32_t totals[kSums * kLanes];
    for (int64_t index = 0; index < tile.blocks; ++index) {
      const int32_t* header = at.header(first);
      const uint8_t* block = at.weights;
      at.inputs += tile.header_bytes;
      at.weights += scale_bytes;
      for (int64_t done = 0, piece; done < tile.span; done += piece) {
        piece = kNarrow ? smaller(kNarrowSpan, tile.span - done) : tile.span;
        Ints sums[kSums];
        each_sum([&](int sum) QK_LAMBDA { sums[sum] = splat(0); });
        add_span(sums, at, piece);
        if constexpr (kSplit) add_excess(sums, at, first);
        int32_t* to = totals;
        QK_OPAQUE(to);
        each_sum([&](int sum) QK_LAMBDA {
          if constexpr (kNarrow) sums[sum] = Dot::widen(sums[sum]) + (done ? load_ints(to + sum * kLanes) : splat(0));
          store(to + sum * kLanes, sums[sum]);
        });
      }
      for (int panel = 0; panel < kPanels; ++panel) {
        scale_block(tile, block + panel * at.apart, header, totals + panel * kRows * kPanelWidth, kRows,
                    tile.accumulate || index, tile.sums + (first + panel * kRows) * kPanelWidth);
      }
    }
  }

  // Short blocks with no zero points, where scaling is a fifth of the work. Biased ones have f16 scales, others f32.
  template <bool kBiased>
  static QK_NOINLINE void run_short(const Tile& tile, int first) {
    float* out = tile.sums + first * kPanelWidth;
    Floats held[kSums];
    if constexpr (kHeld) {
      each_sum([&](int sum) QK_LAMBDA { held[sum] = tile.accumulate ? load(out + sum * kLanes) : splat(0.0f); });
    } else if (!tile.accumulate) {
      clear_rows(out, kPanels * kRows);
    }
    const int64_t span = tile.span;
    Cursor at{tile.inputs + first * kRowBytes, tile.weights, tile.apart, Fetcher(tile)};
    for (int64_t blocks = tile.blocks; blocks > 0; --blocks) {
      const int32_t* header = at.header(first);
      const uint8_t* block = at.weights;
      at.inputs += kBiased ? int(offsetof(BlockHeader, sum)) : tile.header_bytes;
      at.weights += (kBiased ? 2 : 4) * kPanelWidth;
      Ints sums[kSums];
      each_sum([&](int sum) QK_LAMBDA { sums[sum] = splat(kNarrow ? 0 : header[sum / 2 % kRows]); });
      if (kPanels == 1 && kCodeBytes == 1 && span == 2 * kChunk) {  // the usual block, with no loop
        at.fetcher.next(2);
        add_chunks<2>(sums, at);
      } else {
        add_span(sums, at, span);
      }
      if constexpr (!kHeld) QK_OPAQUE(out);
      QK_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const int sum = 2 * kRows * panel;
        scale_short<kBiased>(sums + sum, block + panel * at.apart, header, held + sum, out + sum * kLanes);
      }
    }
    if constexpr (kHeld) each_sum([&](int sum) QK_LAMBDA { store(out + sum * kLanes, held[sum]); });
  }

  // One block with f32 scales, applied in the registers. `kAffine` rows share a zero point. With `kFinishing`, results
  // go straight to the output, through a ReLU at most, and affine ones update the epilogue's `extremes`.
  template <bool kAffine, bool kFinishing, bool kAdding>
  static QK_NOINLINE void run_whole(const Tile& tile, int first, const Epilogue& ending) {
    Cursor at{tile.inputs + first * kRowBytes, tile.weights, 0, Fetcher(tile)};
    const int32_t* header = at.header(first);
    at.inputs += tile.header_bytes;
    at.weights += 4 * kPanelWidth;
    Ints shared[2], sums[kSums];
    for (int vector = 0; kAffine && vector < 2; ++vector) {
      shared[vector] = load_ints(tile.column_sums + vector * kLanes) * splat(header[kZeroPoints]);
    }
    each_sum([&](int sum) QK_LAMBDA {
      sums[sum] = splat(header[sum / 2]);
      if constexpr (kAffine) sums[sum] = sums[sum] - shared[sum % 2];
    });
    add_span(sums, at, tile.span);
    if constexpr (kSplit) add_excess(sums, at, first);
    QK_OPAQUE(header);
    const float* row_scales = reinterpret_cast<const float*>(header + kScales);
    const Floats scale[2] = {as_floats(load_ints(tile.weights)), as_floats(load_ints(tile.weights + kVectorBytes))};
    const Floats bias[2] = {load(ending.bias), load(ending.bias + kLanes)};
    const Floats floor = as_floats(splat(ending.activation == Activation::relu ? 0 : kInfinityBits | kSignBit));
    const int64_t stride = kFinishing ? ending.stride : kPanelWidth;
    float* out = (kFinishing ? ending.out : tile.sums) + first * stride;
    const float* residual = kAdding ? ending.residual + first * stride : nullptr;
    const auto write = [&](auto visit) QK_LAMBDA {
      each_sum([&](int sum) QK_LAMBDA {
        const int64_t place = sum / 2 * stride + sum % 2 * kLanes;
        Floats y = to_floats(sums[sum]) * splat(row_scales[sum / 2]) * scale[sum % 2];
        if constexpr (kFinishing) y = y + bias[sum % 2];
        if constexpr (kAdding) y = y + load(residual + place);
        if constexpr (kFinishing) y = max(floor, y);
        store(out + place, y);
        visit(y);
      });
    };
    if constexpr (kAffine && kFinishing) {
      Extremes extremes(ending.extremes);
      write([&](Floats y) QK_LAMBDA { extremes.include(y); });
    } else {
      write([](Floats) QK_LAMBDA {});
    }
  }

 private:
  static constexpr int kSums = 2 * kRows * kPanels;  // [panel][row][vector]
  // Whether the float sums have registers too. Otherwise each block loads and stores them.
  static constexpr bool kHeld = kSums <= kTileRows;
  static constexpr int kCodeBytes = sizeof(typename Dot::Code);
  static constexpr int kRowBytes = kChunk * kCodeBytes;
  static constexpr int kStepBytes = kVectorBytes * kBits / 4;  // a panel's weights for four inputs

  struct Cursor {
    QK_INLINE const int32_t* header(int first) const {
      return reinterpret_cast<const int32_t*>(inputs - first * kRowBytes) + first;
    }

    const uint8_t *inputs, *weights;
    int64_t apart;
    Fetcher fetcher;
  };

  template <class Body>
  static QK_INLINE void each_sum(Body body) {
    QK_UNROLL
    for (int sum = 0; sum < kSums; sum += 2) body(sum), body(sum + 1);
  }

  static QK_INLINE Ints weights(const uint8_t* step, int vector, int part) {
    if constexpr (kBits == 4) {
      return (vector ? load_ints(step) >> 4 : load_ints(step)) & splat(0x0F0F0F0F);
    } else if constexpr (kCodeBytes == 2) {
      return Dot::pairs(step + (2 * part + vector) * kVectorBytes / 2);
    } else {
      return load_ints(step + vector * kVectorBytes);
    }
  }

  static QK_INLINE void add_chunk(Ints* sums, const uint8_t* x, const uint8_t* w) {
    if constexpr (kPanels > 1) {
      fetch_stream<4 * kStepBytes>(w);
      if constexpr (kRows > 1 || kTileRows < kGroupRows) QK_OPAQUE(x);
    }
    QK_UNROLL
    for (int word = 0; word < 4 * kCodeBytes; ++word) {
      const uint8_t* step = w + word / kCodeBytes * kStepBytes;
      const Ints left = weights(step, 0, word % kCodeBytes), right = weights(step, 1, word % kCodeBytes);
      QK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Ints inputs = splat_word(x + row * kRowBytes + 4 * word);
        if constexpr (requires { &Dot::add_both; }) {
          Dot::add_both(sums + 2 * row, left, right, inputs);
        } else {
          sums[2 * row] = Dot::add(sums[2 * row], left, inputs);
          sums[2 * row + 1] = Dot::add(sums[2 * row + 1], right, inputs);
        }
      }
    }
  }

  template <int kChunks>
  static QK_INLINE void add_chunks(Ints* sums, Cursor& at) {
    QK_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk, at.inputs += kGroupRows * kRowBytes, at.weights += 4 * kStepBytes) {
      QK_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        add_chunk(sums + 2 * kRows * panel, at.inputs, at.weights + panel * at.apart);
      }
    }
  }

  static QK_INLINE void add_span(Ints* sums, Cursor& at, int64_t span) {
    const uint8_t* end = at.inputs + span * kGroupRows * kCodeBytes;
    QK_ROLLED
    do {
      if constexpr (kPanels == 1) at.fetcher.next();
      add_chunks<1>(sums, at);
    } while (at.inputs != end);
  }

  // `at` is at the block's end. All rows take as many entries as the one with most, which spares a branch for each.
  static QK_INLINE void add_excess(Ints* sums, const Cursor& at, int first) {
    const auto* list = reinterpret_cast<const ExcessList*>(at.inputs - first * kRowBytes);
    int32_t most = 0;
    QK_UNROLL
    for (int row = 0; row < kRows; ++row) most = list->counts[first + row] > most ? list->counts[first + row] : most;
    QK_ROLLED
    for (const auto* entries = reinterpret_cast<const Excess*>(list + 1) + first; most > 0; --most) {
      QK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const uint8_t* step = at.weights + int64_t(entries[row].step) * kStepBytes;
        const Ints inputs = splat(entries[row].codes);
        QK_UNROLL
        for (int panel = 0; panel < kPanels; ++panel, step += at.apart) {
          Dot::add_both(sums + 2 * (kRows * panel + row), weights(step, 0, 0), weights(step, 1, 0), inputs);
        }
      }
      entries += kGroupRows;
    }
  }

  template <bool kBiased>
  static QK_INLINE void scale_short(const Ints* sums, const uint8_t* block, const int32_t* header, Floats* held,
                                    float* out) {
    QK_UNROLL
    for (int vector = 0; vector < 2; ++vector) {
      // An f16 scale times the bias is exact, so one fused operation both removes the bias and scales the sum.
      const Floats scale =
          kBiased ? load_halves(block + vector * kLanes * 2) : as_floats(load_ints(block + vector * kVectorBytes));
      const Floats bias = scale * splat(-0x1.8p23f);
      if constexpr (kRows > 1) QK_OPAQUE(header);
      QK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Ints sum = sums[2 * row + vector];
        if constexpr (kNarrow) sum = Dot::widen(sum) + splat(header[row]);
        const Floats row_scale = splat(reinterpret_cast<const float*>(header + kScales)[row]);
        const Floats scaled = !kBiased ? to_floats(sum) * row_scale
                              : kFused ? fma(as_floats(sum), scale, bias)
                                       : (as_floats(sum) - splat(0x1.8p23f)) * scale;
        const Floats factor = kBiased ? row_scale : scale;
        float* at = out + row * kPanelWidth + vector * kLanes;
        if constexpr (kHeld) {
          held[2 * row + vector] = fma(scaled, factor, held[2 * row + vector]);
        } else {
          store(at, fma(scaled, factor, load(at)));
        }
      }
    }
  }
};

}  // namespace
}  // namespace qk
