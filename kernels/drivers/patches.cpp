#include "drivers/patches.h"

#include <cmath>
#include <cstring>

namespace qk {
namespace {

constexpr int64_t kTaskFloats = 1 << 14;

template <int kBytes>
void copy_chunks(const void* from, int64_t from_stride, void* to, int64_t count) {
  for (int64_t chunk = 0; chunk < count; ++chunk) {
    std::memcpy(static_cast<uint8_t*>(to) + chunk * kGroupRows * kBytes,
                static_cast<const uint8_t*>(from) + chunk * from_stride, kBytes);
  }
}

bool overlaps(const Window& window) {
  return window.kernel[0] > window.stride[0] || window.kernel[1] > window.stride[1];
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
      aligned_(unpadded_ && layout.tap_width == layout.channels && layout.channels % kChunk == 0),
      pixel_rounding_(matrix.rounding()) {
  if (matrix.integers() && aligned_ && overlaps(sweep.window)) round_pixels(pool);
}

RowScales Patches::scales_of(int64_t first_pixel, int64_t pixels_per_image) const {
  RowScales rows;
  int64_t image = first_pixel / pixels_per_image, left = (image + 1) * pixels_per_image - first_pixel;
  for (int row = 0; row < kGroupRows; ++row) {
    const ImageScale& own = scales_[std::min(image, sweep_.batch - 1)];
    rows.scale[row] = own.scale;
    rows.zero_point[row] = own.zero_point;
    if (--left > 0) continue;
    left = pixels_per_image;
    ++image;
  }
  return rows;
}

void Patches::round_pixels(Pool& pool) {
  Rounding& how = pixel_rounding_;
  if (layout_.per_image) how.span = layout_.channels;
  how.blocks = sweep_.channels / how.span;
  pixel_block_bytes_ = how.header_bytes + how.span * kGroupRows * matrix_.integers()->code_bytes;
  const int64_t image_pixels = sweep_.height * sweep_.width, pixels = sweep_.batch * image_pixels;
  first_blank_ = round_up(pixels, kGroupRows);
  const int64_t groups = ceil_div(first_blank_ + sweep_.batch, kGroupRows);
  pixel_groups_ = transient_buffer(checked_product({groups, how.blocks, pixel_block_bytes_}));
  const std::vector<float> zeros(sweep_.channels);
  pool.run_ranges(groups, kTaskFloats / (kGroupRows * sweep_.channels), [&](int64_t group, int64_t end) {
    for (; group < end; ++group) {
      const bool blank = group * kGroupRows >= first_blank_;
      const int64_t first = group * kGroupRows - (blank ? first_blank_ : 0);
      const int rows = int(std::min<int64_t>(kGroupRows, (blank ? sweep_.batch : pixels) - first));
      const RowScales known = scales_.empty() ? RowScales{} : scales_of(first, blank ? 1 : image_pixels);
      matrix_.integers()->round_group(how, blank ? zeros.data() : x_ + first * sweep_.channels,
                                      blank ? 0 : sweep_.channels, rows, scales_.empty() ? nullptr : &known,
                                      pixel_groups_.get() + group * how.blocks * pixel_block_bytes_);
    }
  });
}

// Blocks keep their headers. Under one scale an image, the taps join into one block, whose sums are theirs added up.
template <int kRowBytes>
void Patches::gather_codes(const Place& place, int64_t part, uint8_t* group, int row) const {
  const Rounding how = pixel_rounding_;
  const bool joined = layout_.per_image, affine = how.header_bytes == sizeof(BlockHeader);
  const int64_t block_bytes = pixel_block_bytes_, tap_blocks = layout_.channels / how.span, chunks = how.span / kChunk;
  const int64_t first_pixel = place.image * sweep_.height * sweep_.width, blank = first_blank_ + place.image;
  const uint8_t* pixels = pixel_groups_.get() + part * tap_blocks * block_bytes;
  uint8_t* to = group;
  uint32_t start = how.start_bias, sum = 0;  // unsigned, since a start may wrap around
  int32_t zero_point = 0;
  float scale = 0;
  sweep_.each_tap(place, [&](int64_t, int64_t pixel) {
    const uint64_t index = pixel < 0 ? blank : first_pixel + pixel, lane = index % kGroupRows;
    const uint8_t* from = pixels + index / kGroupRows * how.blocks * block_bytes;
    for (int64_t block = 0; block < tap_blocks; ++block, from += block_bytes) {
      copy_chunks<kRowBytes>(from + how.header_bytes + lane * kRowBytes, kGroupRows * kRowBytes,
                             to + how.header_bytes + row * kRowBytes, chunks);
      const auto* source = reinterpret_cast<const BlockHeader*>(from);
      if (joined) {
        start += uint32_t(source->start[lane]) - how.start_bias;
        if (!std::isnan(scale)) scale = source->scale[lane];
        if (affine) sum += source->sum[lane], zero_point = source->zero_point[lane];
        to += block_bytes - how.header_bytes;
        continue;
      }
      auto* header = reinterpret_cast<BlockHeader*>(to);
      header->start[row] = source->start[lane];
      header->scale[row] = source->scale[lane];
      if (affine) header->sum[row] = source->sum[lane], header->zero_point[row] = 0;
      to += block_bytes;
    }
  });
  if (!joined) return;
  auto* header = reinterpret_cast<BlockHeader*>(group);
  header->start[row] = int32_t(start);
  header->scale[row] = scale;
  if (affine) header->sum[row] = int32_t(sum), header->zero_point[row] = zero_point;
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

void Patches::fill(Place place, int rows, int64_t part, uint8_t* group) const {
  const IntegerKernels* integers = matrix_.integers();
  const int64_t image_pixels = sweep_.rows * sweep_.columns;
  const int64_t first = place.image * image_pixels + place.row * sweep_.columns + place.column;
  const auto each_row = [&](const auto& body) {
    for (int row = 0; row < rows; ++row, sweep_.advance(place)) body(row);
  };
  if (pixel_groups_ && integers->code_bytes == 1) {
    return each_row([&](int row) { gather_codes<kChunk>(place, part, group, row); });
  }
  if (pixel_groups_) return each_row([&](int row) { gather_codes<2 * kChunk>(place, part, group, row); });
  if (!integers && aligned_) {
    return each_row([&](int row) { gather_floats(place, part, reinterpret_cast<float*>(group) + row * kChunk); });
  }
  const float* patches = x_ + part * layout_.channels;
  int64_t stride = sweep_.channels;
  if (aligned_ && is_pointwise(sweep_.window)) {
    patches += first * stride;
  } else {
    thread_local Scratch scratch;
    stride = round_up(matrix_.inputs(), kChunk);
    float* copies = scratch.get<float>(kGroupRows * stride);
    each_row([&](int row) {
      std::fill_n(copies + (row + 1) * stride - kChunk, kChunk, 0.0f);
      copy_patch(place, part, copies + row * stride);
    });
    patches = copies;
  }
  if (integers && (layout_.per_image || unpadded_)) {
    const RowScales known = scales_.empty() ? RowScales{} : scales_of(first, image_pixels);
    return integers->round_group(matrix_.rounding(), patches, stride, rows, scales_.empty() ? nullptr : &known, group);
  }
  for (int row = 0; row < rows; ++row) matrix_.fill_row(patches + row * stride, group, row);
}

}  // namespace qk
