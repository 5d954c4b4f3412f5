#include "drivers/image_inputs.h"

#include <bit>
#include <cfloat>
#include <cmath>

namespace qk {
namespace {

constexpr int64_t kTaskFloats = 1 << 15;

ImageScale spanning(float low, float high, const InputPlan& plan) {
  if (!std::isfinite(low) || !std::isfinite(high)) return {NAN, 0};
  if (plan.scale) return {*plan.scale, plan.zero_point};
  if (!plan.affine) return {std::max(-low, high) / 127, 0};
  const float scale = (high - low) / 255;
  return {scale, -128 - int32_t(std::nearbyint(low * inverse_of(scale)))};
}

void raise_to_size(std::atomic<uint32_t>& size, float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(std::fabs(value));
  uint32_t seen = size.load(std::memory_order_relaxed);
  while (seen < bits && !size.compare_exchange_weak(seen, bits, std::memory_order_relaxed)) continue;
}

}  // namespace

float inverse_of(float scale) { return scale >= FLT_MIN ? 1 / scale : 0; }

ImageRanges::ImageRanges(const FloatKernels& kernels, const Tensor& images)
    : kernels_(kernels.blocks),
      images_(images),
      image_floats_(images.size() / std::max<int64_t>(images.shape[0], 1)),
      sizes_(2 * images.shape[0]) {}

void ImageRanges::include(int64_t begin, int64_t end) {
  while (begin < end) {
    const int64_t image = begin / image_floats_, count = std::min(end, (image + 1) * image_floats_) - begin;
    take_in(image, images_.floats() + begin, count);
    begin += count;
  }
}

void ImageRanges::include(int64_t begin, int64_t end, std::span<const float> extremes) {
  const int64_t image = begin / image_floats_;
  if (end > (image + 1) * image_floats_) return include(begin, end);
  take_in(image, extremes.data(), int64_t(extremes.size()));
}

void ImageRanges::take_in(int64_t image, const float* values, int64_t count) {
  float low, high;
  kernels_.extremes(values, count, count, &low, &high);
  raise_to_size(sizes_[2 * image], low);
  raise_to_size(sizes_[2 * image + 1], high);
}

void ImageRanges::include_all(Pool& pool) {
  pool.run_ranges(images_.size(), kTaskFloats, [&](int64_t begin, int64_t end) { include(begin, end); });
}

void ImageRanges::write(float* ranges) const {
  for (size_t end = 0; end < sizes_.size(); ++end) {
    const float size = std::bit_cast<float>(sizes_[end].load());
    ranges[end] = end % 2 ? size : -size;
  }
}

std::vector<ImageScale> image_scales(Pool& pool, const FloatKernels& kernels, const InputPlan& plan, const Tensor& x,
                                     const float* ranges) {
  std::vector<ImageScale> scales(x.shape[0]);
  std::vector<float> found(2 * scales.size());
  if (!ranges) {
    ImageRanges own(kernels, x);
    own.include_all(pool);
    own.write(found.data());
    ranges = found.data();
  }
  for (size_t image = 0; image < scales.size(); ++image) {
    scales[image] = spanning(ranges[2 * image], ranges[2 * image + 1], plan);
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
      transform(kernels, transforms, x.floats() + pixel * channels, y.floats() + pixel * channels, channels);
    }
  });
  return y;
}

Tensor padded_channels(Pool& pool, const Tensor& x, int64_t channels, int64_t width) {
  if (channels == width) return x;
  const Tensor y = Tensor::empty({x.shape[0], x.shape[1], x.shape[2], x.shape[3] / channels * width});
  pool.run_ranges(x.size() / channels, kTaskFloats / width, [&](int64_t run, int64_t end) {
    for (; run < end; ++run) {
      float* out = y.floats() + run * width;
      std::fill(std::copy_n(x.floats() + run * channels, channels, out), out + width, 0.0f);
    }
  });
  return y;
}

}  // namespace qk
