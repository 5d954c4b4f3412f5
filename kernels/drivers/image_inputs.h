// A convolution's input before it is gathered: its transforms, and the scale that a whole image shares.
#pragma once

#include <span>

#include "drivers/weights.h"
#include "drivers/window.h"
#include "runtime/pool.h"

namespace qk {

struct ImageScale {
  float scale;  // NaN where the image has a value that is not finite
  int32_t zero_point;
};

// The lowest and highest value of each image, widened to include zero, as threads meet its pieces in any order.
class ImageRanges {
 public:
  ImageRanges(const FloatKernels& kernels, const Tensor& images);

  // Takes in the images' floats from `begin` up to `end`.
  void include(int64_t begin, int64_t end);
  // The same, where `extremes` include their lowest and highest.
  void include(int64_t begin, int64_t end, std::span<const float> extremes);
  void include_all(Pool& pool);
  // As float32 [batch, 2]. An image with a value that is not finite has such an end.
  void write(float* ranges) const;

 private:
  void take_in(int64_t image, const float* values, int64_t count);

  const BlockKernels& kernels_;
  const Tensor& images_;
  const int64_t image_floats_;
  std::vector<std::atomic<uint32_t>> sizes_;  // of each end, as bits, which keep the order of sizes and put NaN last
};

// One for each image: the plan's own where it is static, and otherwise from the image's range. `ranges` are those of
// `x`, where they are known.
std::vector<ImageScale> image_scales(Pool& pool, const FloatKernels& kernels, const InputPlan& plan, const Tensor& x,
                                     const float* ranges = nullptr);

// `x` after the transforms of each pixel's channels.
Tensor transformed_pixels(Pool& pool, const FloatKernels& kernels, const std::vector<Transform>& transforms,
                          const Tensor& x);

// `x` with zeros after each run of `channels`, up to `width`.
Tensor padded_channels(Pool& pool, const Tensor& x, int64_t channels, int64_t width);

// What inputs are multiplied by before they are rounded.
float inverse_of(float scale);

}  // namespace qk
