// Activation quantization, bit for bit as the reference backend's `quantize_inputs`.
#pragma once

#include "isa/generic/math.h"

namespace qk {
namespace {

// Lane i of the result combines all lanes of parts[i], for `count` parts; later lanes are not defined. Folding many
// vectors together takes a third of the operations that reducing each would.
template <class Combine>
QK_INLINE Ints fold(Ints (&parts)[kLanes], int count, Combine combine) {
  for (int width = kLanes; width > 1; width /= 2, count = (count + 1) / 2) {
    for (int index = 0; index < count; index += 2) {
      const Floats a = as_floats(parts[index]), b = as_floats(parts[index + 1 < count ? index + 1 : index]);
      parts[index / 2] = combine(as_ints(evens(a, b)), as_ints(odds(a, b)));
    }
  }
  return parts[0];
}

// For each of `count` blocks, the largest of zero and of bits(value). Read as integers, floats that are not negative
// keep their order, and infinity and NaN come after all the rest.
template <class Bits>
QK_INLINE Ints block_peaks(const float* x, int count, int64_t span, Bits bits) {
  Ints peaks[kLanes];
  for (int block = 0; block < count; ++block) {
    Ints peak = splat(0);
    for (const float* end = x + span; x != end; x += kChunk) {
      QK_UNROLL
      for (int lane = 0; lane < kChunk; lane += kLanes) peak = max(peak, bits(load_ints(x + lane)));
    }
    peaks[block] = peak;
  }
  return fold(peaks, count, [](Ints a, Ints b) { return max(a, b); });
}

// The largest magnitude's bits for each of `count` blocks, over all that share its scale. `x` is at block `first`.
QK_INLINE Ints magnitude_peaks(const ActivationQuant& how, const float* x, int64_t first, int count) {
  const auto magnitude = [](Ints bits) { return bits & splat(~kSignBit); };
  if (how.shared_blocks == 1) return block_peaks(x, count, how.span, magnitude);
  int32_t peaks[kLanes]{}, found[kLanes];
  for (int block = 0; block < count; ++block) {
    const int64_t place = (first + block) % how.shared_blocks;
    if (block == 0 || place == 0) {
      store(found, block_peaks(x + (block - place) * how.span, 1, how.shared_blocks * how.span, magnitude));
    }
    peaks[block] = found[0];
  }
  return load_ints(peaks);
}

// How to quantize up to kLanes blocks: round(x / scale), clamped to [least, least + range], plus zero_point.
struct BlockRanges {
  BlockRanges(const ActivationQuant& how, const float* x, int64_t first, int count) {
    const Floats zero = splat(0.0f), infinity = as_floats(splat(kInfinityBits));
    const Ints size = magnitude_peaks(how, x, first, count);
    Floats scales = how.fixed ? splat(how.scale) : as_floats(size) / splat(127.0f), low = zero;
    if (how.affine && !how.fixed) {
      low = -as_floats(block_peaks(x, count, how.span, [](Ints bits) { return bits ^ splat(kSignBit); }));
      scales = (as_floats(block_peaks(x, count, how.span, [](Ints bits) { return bits; })) - low) / splat(255.0f);
    }
    const Floats inverses = if_less(scales, splat(FLT_MIN), zero, splat(1.0f) / scales);
    Ints lowest = splat(how.affine ? -128 - how.zero_point : -127);
    if (how.affine && !how.fixed) lowest = to_ints(if_less(as_floats(size), infinity, low * inverses, zero));
    store(scale, if_less(as_floats(size), infinity, scales, as_floats(splat(kNanBits))));
    store(inverse, inverses);
    store(least, to_floats(lowest));
    store(most, to_floats(lowest + splat(how.affine ? 255 : 254)));
    store(zero_point, how.affine ? splat(-128) - lowest : splat(0));
  }

  float scale[kLanes], inverse[kLanes], least[kLanes], most[kLanes];
  int32_t zero_point[kLanes];
};

// A symmetric scale that was found from the values leaves nothing to clamp.
template <class Code, bool kClamped>
void quantize_row_blocks(const ActivationQuant& given, const float* x, uint8_t* group, int row, std::uintptr_t ahead,
                         int step) {
  const ActivationQuant how = given;
  const int64_t block_bytes = how.header_bytes + how.span * kGroupRows * int64_t(sizeof(Code));
  for (int64_t done = 0; done < how.blocks; done += kLanes, group += kLanes * block_bytes) {
    const int count = int(smaller(kLanes, how.blocks - done));
    const BlockRanges ranges(how, x, done, count);
    Ints parts[kLanes];
    for (int block = 0; block < count; ++block) {
      const Floats inverse = splat(ranges.inverse[block]);
      const Floats least = splat(ranges.least[block]), most = splat(ranges.most[block]);
      const Ints zero_point = splat(ranges.zero_point[block]);
      Code* out = reinterpret_cast<Code*>(group + block * block_bytes + how.header_bytes) + row * kChunk;
      Ints sum = splat(0);
      for (const float* end = x + how.span; x != end; x += kChunk, out += kGroupRows * kChunk) {
        fetch_line(ahead);
        ahead += step;
        QK_UNROLL
        for (int lane = 0; lane < kChunk; lane += kLanes) {
          const Floats steps = load(x + lane) * inverse;
          const Ints codes = kClamped ? to_ints(min(max(steps, least), most)) + zero_point : to_ints(steps);
          store(out + lane, codes);
          sum = sum + codes;
        }
      }
      parts[block] = sum;
    }
    int32_t sums[kLanes], starts[kLanes];
    const Ints folded = fold(parts, count, [](Ints a, Ints b) { return a + b; });
    store(sums, folded);
    store(starts, splat(how.start_bias) - folded * splat(how.offset));
    for (int block = 0; block < count; ++block) {
      auto* header = reinterpret_cast<BlockHeader*>(group + block * block_bytes);
      header->start[row] = starts[block];
      header->scale[row] = ranges.scale[block];
      if (how.header_bytes == sizeof(BlockHeader)) {
        header->sum[row] = sums[block];
        header->zero_point[row] = ranges.zero_point[block];
      }
    }
  }
}

template <class Code>
void quantize_row(const ActivationQuant& how, const float* x, uint8_t* group, int row, std::uintptr_t ahead, int step) {
  (how.affine || how.fixed ? quantize_row_blocks<Code, true> : quantize_row_blocks<Code, false>)(how, x, group, row,
                                                                                                 ahead, step);
}

}  // namespace
}  // namespace qk
