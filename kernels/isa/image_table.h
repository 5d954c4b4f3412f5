// An instruction set's kernels for images and for quantizing weights. isa/table.h's rules hold here too.
#pragma once

#include <cstdint>

namespace qk {

// The pixels under one window, without those in the padding. Each has `channels` floats.
struct Taps {
  const float* const* pixels;
  std::int64_t count;
  std::int64_t channels;
};

// out = sum(pixels[i] * weights[i]) * scale * gains + bias + residual, channel by channel, for `columns` output pixels
// in a row.
struct DepthwiseSum {
  const float* const* weights;
  float scale;
  const float* gains;
  const float* bias;
  const float* residual;       // may be null
  std::int64_t columns, step;  // the window moves `step` floats from one to the next
};

// Rows of `channels` floats, and a number for each channel that is taken from them first.
struct Centred {
  const float* x;
  const float* centres;
  std::int64_t rows;
  std::int64_t channels;
};

struct ImageKernels {
  // y[column * y_stride + row] = x[row * x_stride + column]
  void (*transpose)(const float* x, std::int64_t x_stride, float* y, std::int64_t y_stride, std::int64_t rows,
                    std::int64_t columns);
  // `runs` runs of `count` floats, `stride` apart, laid end to end.
  void (*join)(const float* x, std::int64_t stride, std::int64_t runs, std::int64_t count, float* y);
  // A group of float inputs. The taps' pixels are listed as [tap][row of the group], and are whole chunks.
  void (*interleave)(const Taps&, float* group);
  void (*largest)(const Taps&, float* out);
  void (*largest_codes)(const std::int8_t* const* pixels, std::int64_t count, std::int64_t channels, std::int8_t* out);
  void (*average)(const Taps&, float divisor, float* out);
  void (*depthwise)(const Taps&, const DepthwiseSum&, float* out);
  // x * inverse, rounded half to even and clamped; NaN where x is not finite.
  void (*steps)(const float* x, float* y, std::int64_t count, float inverse, float least, float most);
  // Adds each channel's sums of d, d * d, and where there is `dy` of dy and dy * d, to four rows; d is x - centre.
  void (*moments)(const Centred&, const float* dy, double* sums);
  // y = (x - centre) * gain + shift, and where there is `dy`, plus dy * dy_gain.
  void (*rescale)(const Centred&, const float* gains, const float* shifts, const float* dy, const float* dy_gains,
                  float* y);
};

// Both take `count` floats in blocks of `block`, of which the last may be short.
struct BlockKernels {
  // Ranges that include zero. A NaN in a block is both its ends.
  void (*extremes)(const float* x, std::int64_t count, std::int64_t block, float* lows, float* highs);
  // x / scale, rounded half away from zero, plus the zero point if there are any, and clamped.
  void (*quantize)(const float* x, std::int64_t count, std::int64_t block, const float* scales,
                   const std::int8_t* zero_points, int least, int most, std::int8_t* codes);
  void (*widen_f16)(const std::uint16_t* x, float* y, std::int64_t count);
  void (*widen_bf16)(const std::uint16_t* x, float* y, std::int64_t count);
};

}  // namespace qk
