// A convolution's input before it is gathered: its transforms, and the scale that a whole image shares.
#pragma once

#include "drivers/weights.h"
#include "drivers/window.h"
#include "runtime/pool.h"

namespace qk {

struct ImageScale {
  float scale;  // NaN where the image has a value that is not finite
  int32_t zero_point;
};

// One for each image: the plan's own where it is static, and otherwise from the image's range.
std::vector<ImageScale> image_scales(Pool& pool, const FloatKernels& kernels, const InputPlan& plan, const Tensor& x);

// `x` after the transforms of each pixel's channels.
Tensor transformed_pixels(Pool& pool, const FloatKernels& kernels, const std::vector<Transform>& transforms,
                          const Tensor& x);

// What inputs are multiplied by before they are rounded.
float inverse_of(float scale);

}  // namespace qk
