#include "drivers/patches.h"

#include <cstring>

namespace qk {
namespace {

template <int kBytes>
void copy_chunks(const void* from, int64_t from_stride, void* to, int64_t count) {
  for (int64_t chunk = 0; chunk < count; ++chunk) {
    std::memcpy(static_cast<uint8_t*>(to) + chunk * kGroupRows * kBytes,
                static_cast<const uint8_t*>(from) + chunk * from_stride, kBytes);
  }
}

// Then the input's pixels are the product's rows as they lie.
bool is_pointwise(const Window& window) {
  return window.taps() == 1 && window.stride == Pair{1, 1} && window.padding == decltype(window.padding){};
}

}  // namespace

Patches::Patches(Pool& pool, const Matrix& matrix, const PatchLayout& layout, const Sweep& sweep, const float* x,
                 std::vector<ImageScale> scales)
    : matrix_(matrix),
      layout_(layout),
      sweep_(sweep),
      x_(x),
      scales_(std::move(scales)),
      unpadded_(matrix.rounding().blocks * matrix.rounding().span == matrix.inputs()),
      aligned_(unpadded_ && layout.tap_width == layout.channels && layout.channels % kChunk == 0) {
  if (matrix.integers() && (layout.per_image || aligned_) && PixelCodes::suits(sweep)) {
    codes_.emplace(pool, matrix, sweep, layout.channels, x, scales_);
  }
}

RowScales Patches::scales_of(Place place) const {
  RowScales rows;
  for (int row = 0; row < kGroupRows; ++row, sweep_.advance(place)) {
    const ImageScale& own = scales_[std::min(place.image, sweep_.batch - 1)];
    rows.scale[row] = own.scale;
    rows.zero_point[row] = own.zero_point;
  }
  return rows;
}

void Patches::gather_floats(const Place& place, int64_t part, float* out) const {
  static constexpr float kZeros[kChunk]{};
  const float* image = x_ + place.image * sweep_.image_floats() + part * layout_.channels;
  sweep_.each_tap(place, [&](int64_t tap, int64_t pixel) {
    copy_chunks<sizeof kZeros>(pixel < 0 ? kZeros : image + pixel * sweep_.channels, pixel < 0 ? 0 : sizeof kZeros,
                               out + tap * layout_.channels * kGroupRows, layout_.channels / kChunk);
  });
}

void Patches::copy_patch(const Place& place, int64_t part, float* out) const {
  const Window& window = sweep_.window;
  const float* image = x_ + place.image * sweep_.image_floats() + part * layout_.channels;
  if (window.dilation[1] > 1 || layout_.tap_width != sweep_.channels || layout_.channels != sweep_.channels) {
    return sweep_.each_tap(place, [&](int64_t tap, int64_t pixel) {
      const int64_t count = pixel < 0 ? 0 : layout_.channels;
      if (count) std::copy_n(image + pixel * sweep_.channels, count, out + tap * layout_.tap_width);
      std::fill_n(out + tap * layout_.tap_width + count, layout_.tap_width - count, 0.0f);
    });
  }
  // A row of the window is one run of memory, which matters where a pixel is only three floats.
  const int64_t run = window.kernel[1] * sweep_.channels, line = sweep_.width * sweep_.channels;
  const int64_t left = sweep_.left(place) * sweep_.channels;
  const int64_t begin = std::clamp<int64_t>(-left, 0, run), end = std::clamp(line - left, begin, run);
  for (int64_t i = 0, y = sweep_.top(place); i < window.kernel[0]; ++i, y += window.dilation[0], out += run) {
    const int64_t count = 0 <= y && y < sweep_.height ? end - begin : 0;
    if (count < run) std::fill_n(out, run, 0.0f);
    if (count) std::copy_n(image + y * line + left + begin, count, out + begin);
  }
}

Stretch Patches::source(Place place, int64_t rows) const {
  const Window& window = sweep_.window;
  if (rows <= 0 || window.taps() > 1 || window.padding != decltype(window.padding){}) return {};
  const int64_t first = (place.image * sweep_.height + sweep_.top(place)) * sweep_.width + sweep_.left(place);
  return {x_ + first * sweep_.channels, rows * window.stride[1] * sweep_.channels * int64_t(sizeof *x_)};
}

void Patches::fill(Place place, int rows, int64_t part, uint8_t* group) const {
  if (codes_) return codes_->gather(place, rows, part, group);
  const IntegerKernels* integers = matrix_.integers();
  const auto each_row = [&](const auto& body) {
    Place own = place;
    for (int row = 0; row < rows; ++row, sweep_.advance(own)) body(own, row);
  };
  if (!integers && aligned_) {
    return each_row(
        [&](const Place& own, int row) { gather_floats(own, part, reinterpret_cast<float*>(group) + row * kChunk); });
  }
  const float* patches = x_ + part * layout_.channels;
  int64_t stride = sweep_.channels;
  if (aligned_ && is_pointwise(sweep_.window)) {
    patches += ((place.image * sweep_.rows + place.row) * sweep_.columns + place.column) * stride;
  } else {
    thread_local Scratch scratch;
    stride = round_up(matrix_.inputs(), kChunk);
    float* copies = scratch.get<float>(kGroupRows * stride);
    each_row([&](const Place& own, int row) {
      std::fill_n(copies + (row + 1) * stride - kChunk, kChunk, 0.0f);
      copy_patch(own, part, copies + row * stride);
    });
    patches = copies;
  }
  if (integers && (layout_.per_image || unpadded_)) {
    const RowScales known = scales_.empty() ? RowScales{} : scales_of(place);
    return integers->round_group(matrix_.rounding(), patches, stride, rows, scales_.empty() ? nullptr : &known, group);
  }
  for (int row = 0; row < rows; ++row) matrix_.fill_row(patches + row * stride, group, row);
}

}  // namespace qk
