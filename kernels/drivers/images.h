// Operations on images that have no weights.
#pragma once

#include "drivers/window.h"
#include "runtime/engine.h"

namespace qk {

Tensor to_nhwc(const Engine& engine, const Tensor& x);
Tensor to_nchw(const Engine& engine, const Tensor& x);

// The largest value or the average under each window. An average counts padding as zeros.
Tensor pool_pixels(const Engine& engine, const Tensor& x, const Window& window, bool largest);

}  // namespace qk
