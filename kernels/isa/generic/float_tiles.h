// Products of float inputs with weights of any storage, which widen to float32 on the way.
#pragma once

#include "isa/generic/tiles.h"

namespace qk {
namespace {

// Reads a panel four inputs at a time. Codes are packed with an offset of 128, or of 8 for int4.
template <Storage kStorage>
class PanelReader {
 public:
  static constexpr bool kCodes = kStorage == Storage::int8 || kStorage == Storage::int4;

  explicit PanelReader(const Tile& tile)
      : blocks(kCodes ? tile.blocks : 1), span(kCodes ? tile.span : tile.blocks * tile.span), at_(tile.weights) {}

  QK_INLINE void start_block(const Tile& tile) {
    if constexpr (kCodes) {
      const BlockScales block(tile, at_);
      at_ = block.codes;
      for (int vector = 0; vector < 2; ++vector) {
        scale_[vector] = block.scale(vector);
        zero_[vector] = splat(0x1p23f + (kStorage == Storage::int8 ? 128 : 8));
        if (tile.zero_points) zero_[vector] = zero_[vector] + block.zero_point(vector);
      }
    }
  }

  // The weights that the next inputs' number `input` meets.
  QK_INLINE Floats get(int input, int vector) const {
    if constexpr (kStorage == Storage::f32) {
      return as_floats(words(2 * input + vector));
    } else if constexpr (kStorage == Storage::bf16) {
      const Ints pairs = words(input / 2 * 2 + vector);
      return as_floats(input % 2 ? pairs & splat(-65536) : pairs << 16);
    } else if constexpr (kStorage == Storage::f16) {
      const uint8_t* pairs = at_ + (input / 2 * 2 + vector) * kVectorBytes;
      const Floats low = load_halves(pairs), high = load_halves(pairs + kVectorBytes / 2);
      return input % 2 ? odds(low, high) : evens(low, high);
    } else {
      const Ints codes = kStorage == Storage::int8 ? words(vector) >> 8 * input & splat(255)
                                                   : words(0) >> (8 * input + 4 * vector) & splat(15);
      // In the low bits of the float 2^23, a code needs no conversion.
      return (as_floats(codes ^ as_ints(splat(0x1p23f))) - zero_[vector]) * scale_[vector];
    }
  }

  QK_INLINE void advance() {
    constexpr int kBits = kStorage == Storage::f32 ? 32 : kStorage == Storage::int8 ? 8 : kCodes ? 4 : 16;
    at_ += 4 * kPanelWidth * kBits / 8;
  }

  const int64_t blocks, span;

 private:
  QK_INLINE Ints words(int index) const { return load_ints(at_ + index * kVectorBytes); }

  const uint8_t* at_;
  Floats scale_[2]{}, zero_[2]{};
};

template <Storage kStorage>
struct FloatTile {
  template <int kRows>
  static QK_INLINE void step(Floats (&sums)[kRows][2], const float* x, const PanelReader<kStorage>& panel, int input) {
    const Floats left = panel.get(input, 0), right = panel.get(input, 1);
    QK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats value = splat(x[row * kChunk + input]);
      sums[row][0] = fma(value, left, sums[row][0]);
      sums[row][1] = fma(value, right, sums[row][1]);
    }
  }

  template <int kRows>
  static QK_NOINLINE void run(const Tile& tile, int first) {
    Floats sums[kRows][2];
    QK_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row][0] = sums[row][1] = splat(0.0f);
    PanelReader<kStorage> panel(tile);
    const float* x = reinterpret_cast<const float*>(tile.inputs) + first * kChunk;
    const uint8_t* ahead = tile.ahead;
    const int ahead_lines = first ? 0 : tile.ahead_lines;
    for (int64_t block = 0; block < panel.blocks; ++block) {
      panel.start_block(tile);
      for (int64_t chunks = panel.span / kChunk; chunks > 0; --chunks, x += (kGroupRows - 1) * kChunk) {
        fetch_ahead(ahead, ahead_lines);
        QK_ROLLED
        for (int quarter = 0; quarter < 4; ++quarter, x += 4, panel.advance()) {
          QK_UNROLL
          for (int input = 0; input < 4; ++input) step(sums, x, panel, input);
        }
      }
    }
    if constexpr (kStorage == Storage::f32) {
      QK_ROLLED
      for (int input = 0; input < panel.span % kChunk; ++input) step(sums, x, panel, input);
    }
    float* out = tile.sums + first * kPanelWidth;
    if (tile.accumulate) {
      QK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        sums[row][0] = sums[row][0] + load(out + row * kPanelWidth);
        sums[row][1] = sums[row][1] + load(out + row * kPanelWidth + kLanes);
      }
    }
    QK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      store(out + row * kPanelWidth, sums[row][0]);
      store(out + row * kPanelWidth + kLanes, sums[row][1]);
    }
  }
};

template <Storage kStorage>
void widen(const Tile& tile, float* out) {
  PanelReader<kStorage> panel(tile);
  for (int64_t block = 0; block < panel.blocks; ++block) {
    panel.start_block(tile);
    for (int64_t done = 0; done < panel.span; done += 4, panel.advance()) {
      QK_UNROLL
      for (int input = 0; input < 4; ++input, out += kPanelWidth) {
        store(out, panel.get(input, 0));
        store(out + kLanes, panel.get(input, 1));
      }
    }
  }
}

template <Activation kKind>
QK_INLINE void finish_rows(const Epilogue given) {
  if (given.gated) {
    const Floats gate_bias = load(given.bias), bias = load(given.bias + kLanes);
    for (int row = 0; row < given.rows; ++row) {
      const float* sums = given.sums + row * kPanelWidth;
      const Floats y = activated<kKind>(load(sums) + gate_bias) * (load(sums + kLanes) + bias);
      store_some(given.out + row * given.stride, y, given.columns);
    }
    return;
  }
  for (int row = 0; row < given.rows; ++row) {
    for (int column = 0; column < given.columns; column += kLanes) {
      const int64_t at = row * given.stride + column;
      Floats y = load(given.sums + row * kPanelWidth + column) + load(given.bias + column);
      if (given.residual) y = y + load_some(given.residual + at, given.columns - column);
      store_some(given.out + at, activated<kKind>(y), given.columns - column);
    }
  }
}

void finish(const Epilogue& given) {
  with_activation(given.activation, [&]<Activation kKind>() { finish_rows<kKind>(given); });
}

}  // namespace
}  // namespace qk
