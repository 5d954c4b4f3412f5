#include "drivers/patches.h"

namespace qk {
namespace {

// Whether the input's pixels are already the GEMM's rows.
bool is_pointwise(const Window& window) {
  return window.taps() == 1 && window.stride == Pair{1, 1} && window.padding == decltype(window.padding){};
}

}  // namespace

Patches::Patches(Pool& pool, const Matrix& matrix, const PatchLayout& layout, const Sweep& sweep, const Tensor& x,
                 std::vector<ImageScale> scales)
    : matrix_(matrix),
      layout_(layout),
      sweep_(sweep),
      x_(x),
      scales_(std::move(scales)),
      aligned_(layout.contiguous && layout.channels % kChunk == 0),
      zeros_(layout.channels),
      zero_codes_(layout.channels, int8_t(matrix.quant().zero_point)) {
  const Window& window = sweep.window;
  for (int64_t tap = 0; tap < window.taps(); ++tap) {
    const int64_t row = tap / window.kernel[1] * window.dilation[0],
                  column = tap % window.kernel[1] * window.dilation[1];
    tap_offsets_.push_back((row * sweep.width + column) * sweep.channels);
  }
  if (x.dtype == Dtype::f32 && matrix.integers() && (layout.per_image || aligned_) && PixelCodes::suits(sweep)) {
    codes_.emplace(pool, matrix, sweep, layout.channels, x.floats(), scales_);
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

template <class T>
const T* const* Patches::pixels_under(Place place, int rows, const T* x, const T* padding) const {
  thread_local Scratch scratch;
  const Sweep& sweep = sweep_;
  const int64_t taps = int64_t(tap_offsets_.size()), *offsets = tap_offsets_.data();
  const T** __restrict pixels = scratch.get<const T*>(taps * kGroupRows);
  for (int row = 0; row < kGroupRows; ++row) {
    const T* image = x + place.image * sweep.image_floats();
    if (sweep.is_inside(place)) {
      const T* first = image + (sweep.top(place) * sweep.width + sweep.left(place)) * sweep.channels;
      for (int64_t tap = 0; tap < taps; ++tap) pixels[tap * kGroupRows + row] = first + offsets[tap];
    } else {
      sweep.each_tap(place, [&](int64_t tap, int64_t pixel) {
        pixels[tap * kGroupRows + row] = pixel < 0 ? padding : image + pixel * sweep.channels;
      });
    }
    if (row + 1 < rows) sweep.advance(place);
  }
  return pixels;
}

void Patches::copy_patch(const Place& place, int64_t part, float* out) const {
  const Window& window = sweep_.window;
  const float* image = x_.floats() + place.image * sweep_.image_floats() + part * layout_.channels;
  if (window.dilation[1] > 1 || layout_.channels != sweep_.channels) {
    return sweep_.each_tap(place, [&](int64_t tap, int64_t pixel) {
      std::copy_n(pixel < 0 ? zeros_.data() : image + pixel * sweep_.channels, layout_.channels,
                  out + tap * layout_.channels);
    });
  }
  // A row of the window is one run of memory, which matters where a pixel is only three floats.
  const int64_t run = window.kernel[1] * sweep_.channels, line = sweep_.width * sweep_.channels;
  const int64_t left = sweep_.left(place) * sweep_.channels;
  const int64_t top = sweep_.top(place), bottom = top + (window.kernel[0] - 1) * window.dilation[0];
  if (0 <= top && bottom < sweep_.height && 0 <= left && left + run <= line) {
    return matrix_.floats().images.join(image + top * line + left, window.dilation[0] * line, window.kernel[0], run,
                                        out);
  }
  const int64_t begin = std::clamp<int64_t>(-left, 0, run), end = std::clamp(line - left, begin, run);
  for (int64_t i = 0, y = top; i < window.kernel[0]; ++i, y += window.dilation[0], out += run) {
    const int64_t count = 0 <= y && y < sweep_.height ? end - begin : 0;
    if (count < run) std::fill_n(out, run, 0.0f);
    if (count) std::copy_n(image + y * line + left + begin, count, out + begin);
  }
}

Stretch Patches::source(Place place, int64_t rows) const {
  const Window& window = sweep_.window;
  const int64_t bottom = sweep_.top(place) + (window.kernel[0] - 1) * window.dilation[0];
  if (rows <= 0 || codes_ || bottom < 0 || bottom >= sweep_.height) return {};
  const int64_t left = std::clamp<int64_t>(sweep_.left(place), 0, sweep_.width);
  const int64_t first = (place.image * sweep_.height + bottom) * sweep_.width + left;
  const int64_t pixel_bytes = sweep_.channels * item_bytes(x_.dtype);
  return {x_.as<uint8_t>() + first * pixel_bytes, rows * window.stride[1] * pixel_bytes};
}

void Patches::fill(Place place, int rows, int64_t part, uint8_t* group) const {
  gather(place, rows, part, group);
  matrix_.close_group(group, rows);
}

void Patches::gather(Place place, int rows, int64_t part, uint8_t* group) const {
  if (codes_) return codes_->gather(place, rows, part, group);
  const IntegerKernels* integers = matrix_.integers();
  const int64_t taps = sweep_.window.taps(), channels = layout_.channels;
  if (x_.dtype == Dtype::i8) {
    const auto pixels = pixels_under(place, rows, x_.as<const int8_t>() + part * channels, zero_codes_.data());
    return integers->gather_codes(matrix_.quant(), pixels, taps, channels, group);
  }
  const float* patches = x_.floats() + part * channels;
  if (!integers && aligned_) {
    const Taps under{pixels_under(place, rows, patches, zeros_.data()), taps, channels};
    return matrix_.floats().images.interleave(under, reinterpret_cast<float*>(group));
  }
  int64_t stride = sweep_.channels;
  if (aligned_ && is_pointwise(sweep_.window)) {
    patches += ((place.image * sweep_.rows + place.row) * sweep_.columns + place.column) * stride;
  } else {
    thread_local Scratch scratch;
    stride = round_up(matrix_.inputs(), kChunk);
    float* copies = scratch.get<float>(kGroupRows * stride);
    Place own = place;
    for (int row = 0; row < rows; ++row, sweep_.advance(own)) {
      std::fill_n(copies + (row + 1) * stride - kChunk, kChunk, 0.0f);
      copy_patch(own, part, copies + row * stride);
    }
    patches = copies;
  }
  if (!layout_.contiguous) {
    for (int row = 0; row < rows; ++row) matrix_.fill_row(patches + row * stride, group, row);
  } else if (integers) {
    const RowScales known = scales_.empty() ? RowScales{} : scales_of(place);
    integers->quantize_group(matrix_.quant(), patches, stride, rows, scales_.empty() ? nullptr : &known, group);
  } else {
    const float* starts[kGroupRows];
    for (int row = 0; row < kGroupRows; ++row) starts[row] = patches + std::min(row, rows - 1) * stride;
    matrix_.floats().images.interleave({starts, 1, stride}, reinterpret_cast<float*>(group));
  }
}

}  // namespace qk
