#include "drivers/image_inputs.h"

#include <cfloat>
#include <cmath>

namespace qk {
namespace {

constexpr int64_t kTaskFloats = 1 << 15;

ImageScale spanning(const float* lows, const float* highs, int64_t count, bool affine) {
  float low = 0, high = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (!std::isfinite(lows[i]) || !std::isfinite(highs[i])) return {NAN, 0};
    low = std::min(low, lows[i]);
    high = std::max(high, highs[i]);
  }
  if (!affine) return {std::max(-low, high) / 127, 0};
  const float scale = (high - low) / 255;
  return {scale, -128 - int32_t(std::nearbyint(low * inverse_of(scale)))};
}

}  // namespace

float inverse_of(float scale) { return scale >= FLT_MIN ? 1 / scale : 0; }

std::vector<ImageScale> image_scales(Pool& pool, const FloatKernels& kernels, const InputPlan& plan, const Tensor& x) {
  const int64_t batch = x.shape[0];
  std::vector<ImageScale> scales(batch, {plan.scale.value_or(1), plan.zero_point});
  if (plan.scale || batch == 0) return scales;
  const int64_t floats = x.size() / batch, pieces = ceil_div(floats, kTaskFloats);
  std::vector<float> lows(batch * pieces), highs(batch * pieces);
  pool.run(batch * pieces, [&](int64_t task) {
    const int64_t begin = task % pieces * kTaskFloats, count = std::min(kTaskFloats, floats - begin);
    kernels.blocks.extremes(x.floats() + task / pieces * floats + begin, count, count, &lows[task], &highs[task]);
  });
  for (int64_t image = 0; image < batch; ++image) {
    scales[image] = spanning(&lows[image * pieces], &highs[image * pieces], pieces, plan.affine);
  }
  return scales;
}

Tensor transformed_pixels(Pool& pool, const FloatKernels& kernels, const std::vector<Transform>& transforms,
                          const Tensor& x) {
  if (transforms.empty()) return x;
  const Tensor y = Tensor::empty(x.shape);
  const int64_t channels = x.shape[3];
  pool.run_ranges(x.size() / channels, kTaskFloats / channels, [&](int64_t begin, int64_t end) {
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      const float* from = x.floats() + pixel * channels;
      float* to = y.floats() + pixel * channels;
      for (const Transform& transform : transforms) {
        transform.apply(kernels, from, to, channels);
        from = to;
      }
    }
  });
  return y;
}

}  // namespace qk
