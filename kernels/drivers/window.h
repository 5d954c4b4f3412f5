// A window that slides over NHWC images, as convolutions and poolings have.
#pragma once

#include <array>

#include "runtime/tensor.h"

namespace qk {

using Pair = std::array<int64_t, 2>;  // rows, columns

struct Window {
  // `padding` is top, bottom, left, right.
  Window(Pair kernel, Pair stride, Pair dilation, std::array<int64_t, 4> padding);

  int64_t taps() const { return kernel[0] * kernel[1]; }

  Pair kernel, stride, dilation;
  std::array<int64_t, 4> padding;
};

// An output pixel.
struct Place {
  int64_t image, row, column;
};

// A window's positions over one batch. Output pixels are numbered in memory order, through all images.
struct Sweep {
  // Refuses a tensor that is no batch of images, or is smaller than the window.
  Sweep(const Window& window, const Tensor& x, Dtype dtype = Dtype::f32);

  Shape output_shape(int64_t outputs) const { return {batch, rows, columns, outputs}; }
  int64_t output_pixels() const { return batch * rows * columns; }
  int64_t image_floats() const { return height * width * channels; }

  Place place(int64_t pixel) const { return {pixel / (rows * columns), pixel / columns % rows, pixel % columns}; }
  void advance(Place& place) const {
    if (++place.column < columns) return;
    place.column = 0;
    if (++place.row < rows) return;
    place.row = 0;
    ++place.image;
  }

  // Where the window's first tap lies in the image. Padding is outside it.
  int64_t top(const Place& place) const { return place.row * window.stride[0] - window.padding[0]; }
  int64_t left(const Place& place) const { return place.column * window.stride[1] - window.padding[2]; }
  int64_t extent(int axis) const { return window.dilation[axis] * (window.kernel[axis] - 1) + 1; }
  bool is_inside(const Place& place) const {
    return top(place) >= 0 && top(place) + extent(0) <= height && left(place) >= 0 && left(place) + extent(1) <= width;
  }

  // Calls visit(tap, pixel) in order, with the pixel's index within its image, or -1 for padding.
  template <class Visit>
  void each_tap(const Place& place, const Visit& visit) const {
    const int64_t first_column = left(place);
    for (int64_t i = 0, y = top(place), tap = 0; i < window.kernel[0]; ++i, y += window.dilation[0]) {
      const bool inside = uint64_t(y) < uint64_t(height);
      for (int64_t j = 0, x = first_column; j < window.kernel[1]; ++j, x += window.dilation[1]) {
        visit(tap++, inside && uint64_t(x) < uint64_t(width) ? y * width + x : -1);
      }
    }
  }

  Window window;
  int64_t batch, height, width, channels;  // of the input
  int64_t rows, columns;                   // of the output
};

}  // namespace qk
