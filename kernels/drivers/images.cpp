#include "drivers/images.h"

namespace qk {
namespace {

constexpr int64_t kTaskFloats = 1 << 14;
// A tile of this side, and its transpose, fill a 32 KB first-level cache.
constexpr int64_t kTileSide = 64;

// Each of x's images is a matrix of [rows, columns].
Tensor transposed(const Engine& engine, const Tensor& x, Shape shape, int64_t rows, int64_t columns) {
  const Tensor y = Tensor::empty(std::move(shape));
  if (y.size() == 0) return y;
  const auto transpose = engine.kernels().floats->images.transpose;
  const int64_t down = ceil_div(rows, kTileSide), across = ceil_div(columns, kTileSide);
  const int64_t grain = kTaskFloats / (std::min(rows, kTileSide) * std::min(columns, kTileSide));
  engine.submit([=](Pool& pool) {
    pool.run_ranges(x.shape[0] * down * across, grain, [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        const int64_t image = tile / (down * across) * rows * columns;
        const int64_t row = tile / across % down * kTileSide, column = tile % across * kTileSide;
        transpose(x.floats() + image + row * columns + column, columns, y.floats() + image + column * rows + row, rows,
                  std::min(kTileSide, rows - row), std::min(kTileSide, columns - column));
      }
    });
  });
  return y;
}

// Calls reduce(pixels, how many, channels, out) with the pixels under each window.
template <class T, class Reduce>
Tensor pooled(const Engine& engine, const Tensor& x, Dtype dtype, const Window& window, Reduce reduce) {
  const Sweep sweep(window, x, dtype);
  const Tensor y = Tensor::empty(sweep.output_shape(sweep.channels), dtype);
  if (y.size() == 0) return y;
  const int64_t most_taps = std::min(window.taps(), sweep.height * sweep.width);
  engine.submit([=](Pool& pool) {
    pool.run_ranges(sweep.output_pixels(), kTaskFloats / (most_taps * sweep.channels), [&](int64_t begin, int64_t end) {
      thread_local Scratch scratch;
      const T** pixels = scratch.get<const T*>(most_taps);
      for (Place place = sweep.place(begin); begin < end; ++begin, sweep.advance(place)) {
        const T* image = x.as<T>() + place.image * sweep.image_floats();
        int64_t count = 0;
        sweep.each_tap(place, [&](int64_t, int64_t pixel) {
          if (pixel >= 0) pixels[count++] = image + pixel * sweep.channels;
        });
        reduce(pixels, count, sweep.channels, y.as<T>() + begin * sweep.channels);
      }
    });
  });
  return y;
}

}  // namespace

Tensor to_nhwc(const Engine& engine, const Tensor& x) {
  const Shape& s = x.expect_rank(Dtype::f32, 4).shape;
  return transposed(engine, x, {s[0], s[2], s[3], s[1]}, s[1], checked_product({s[2], s[3]}));
}

Tensor to_nchw(const Engine& engine, const Tensor& x) {
  const Shape& s = x.expect_rank(Dtype::f32, 4).shape;
  return transposed(engine, x, {s[0], s[3], s[1], s[2]}, checked_product({s[1], s[2]}), s[3]);
}

Tensor pool_pixels(const Engine& engine, const Tensor& x, const Window& window, bool largest) {
  const ImageKernels* kernels = &engine.kernels().floats->images;
  if (largest && x.dtype == Dtype::i8) return pooled<int8_t>(engine, x, Dtype::i8, window, kernels->largest_codes);
  return pooled<float>(engine, x, Dtype::f32, window,
                       [=](const float* const* pixels, int64_t count, int64_t channels, float* out) {
                         const Taps taps{pixels, count, channels};
                         largest ? kernels->largest(taps, out) : kernels->average(taps, float(window.taps()), out);
                       });
}

}  // namespace qk
