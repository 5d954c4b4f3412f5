// Micro-kernels for float activations, with float or weight-only quantized weights that are converted to float32.
#pragma once

#include "isa/generic/tiles.h"

namespace qk {
namespace {

// Reads a panel four inputs at a time. Codes are packed with an offset of 128, or of 8 for int4.
template <Storage kStorage>
class PanelReader {
 public:
  static constexpr bool kCodes = kStorage == Storage::int8 || kStorage == Storage::int4;

  static constexpr int kBits = kStorage == Storage::f32 ? 32 : kStorage == Storage::int8 ? 8 : kCodes ? 4 : 16;
  static constexpr int kStepBytes = 4 * kPanelWidth * kBits / 8;

  // Floats have no blocks.
  static int64_t blocks(const Tile& tile) { return kCodes ? tile.blocks : 1; }
  static int64_t span(const Tile& tile) { return kCodes ? tile.span : tile.blocks * tile.span; }

  QK_INLINE void start(const uint8_t* weights) { at_ = weights; }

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

  QK_INLINE void advance() { at_ += kStepBytes; }
  QK_INLINE void fetch() const { fetch_stream<kStepBytes>(at_); }

 private:
  QK_INLINE Ints words(int index) const { return load_ints(at_ + index * kVectorBytes); }

  const uint8_t* at_ = nullptr;
  Floats scale_[2]{}, zero_[2]{};
};

template <Storage kStorage, int kRows, int kPanels>
class FloatTile {
 public:
  static QK_NOINLINE void run(const Tile& tile, int first) {
    Floats sums[kPanels * kRows][2];
    QK_UNROLL
    for (int row = 0; row < kPanels * kRows; ++row) sums[row][0] = sums[row][1] = splat(0.0f);
    Reader readers[kPanels];
    QK_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) readers[panel].start(tile.weights + panel * tile.apart);
    const float* x = reinterpret_cast<const float*>(tile.inputs) + first * kChunk;
    const int64_t span = Reader::span(tile);
    Fetcher fetcher(tile);
    for (int64_t blocks = Reader::blocks(tile); blocks > 0; --blocks) {
      QK_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) readers[panel].start_block(tile);
      for (int64_t chunks = span / kChunk; chunks > 0; --chunks, x += (kGroupRows - 1) * kChunk) {
        if constexpr (kPanels == 1) fetcher.next();
        QK_ROLLED
        for (int quarter = 0; quarter < 4; ++quarter, x += 4) {
          QK_UNROLL
          for (int panel = 0; panel < kPanels; ++panel) add_four(sums + panel * kRows, x, readers[panel]);
        }
      }
    }
    if constexpr (kStorage == Storage::f32) {
      QK_ROLLED
      for (int input = 0; input < span % kChunk; ++input) {
        QK_UNROLL
        for (int panel = 0; panel < kPanels; ++panel) add_one(sums + panel * kRows, x, readers[panel], input);
      }
    }
    float* out = tile.sums + first * kPanelWidth;
    if (tile.accumulate) {
      QK_UNROLL
      for (int row = 0; row < kPanels * kRows; ++row) {
        sums[row][0] = sums[row][0] + load(out + row * kPanelWidth);
        sums[row][1] = sums[row][1] + load(out + row * kPanelWidth + kLanes);
      }
    }
    QK_UNROLL
    for (int row = 0; row < kPanels * kRows; ++row) {
      store(out + row * kPanelWidth, sums[row][0]);
      store(out + row * kPanelWidth + kLanes, sums[row][1]);
    }
  }

 private:
  using Reader = PanelReader<kStorage>;

  static QK_INLINE void add_one(Floats (*sums)[2], const float* x, const Reader& reader, int input) {
    const Floats left = reader.get(input, 0), right = reader.get(input, 1);
    QK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats value = splat(x[row * kChunk + input]);
      sums[row][0] = fma(value, left, sums[row][0]);
      sums[row][1] = fma(value, right, sums[row][1]);
    }
  }

  static QK_INLINE void add_four(Floats (*sums)[2], const float* x, Reader& reader) {
    if constexpr (kPanels > 1) reader.fetch();
    if constexpr (kPanels > 1 && kRows > 1) QK_OPAQUE(x);
    QK_UNROLL
    for (int input = 0; input < 4; ++input) add_one(sums, x, reader, input);
    reader.advance();
  }
};

template <Storage kStorage>
struct FloatTiles {
  template <int kRows, int kPanels>
  static void run(const Tile& tile, int first) {
    FloatTile<kStorage, kRows, kPanels>::run(tile, first);
  }
};

template <Storage kStorage>
void widen(const Tile& tile, float* out) {
  PanelReader<kStorage> panel;
  panel.start(tile.weights);
  const int64_t span = panel.span(tile);
  for (int64_t blocks = panel.blocks(tile); blocks > 0; --blocks) {
    panel.start_block(tile);
    for (int64_t done = 0; done < span; done += 4, panel.advance()) {
      QK_UNROLL
      for (int input = 0; input < 4; ++input, out += kPanelWidth) {
        store(out, panel.get(input, 0));
        store(out + kLanes, panel.get(input, 1));
      }
    }
  }
}

}  // namespace
}  // namespace qk
