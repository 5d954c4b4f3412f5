// The rows of a convolution's implicit GEMM (im2col): for each output pixel, the inputs under its window.
//
// They are only built as groups, for one task's pixels. Where windows overlap, pixels are quantized once beforehand,
// and the rows are copied from those.
#pragma once

#include "drivers/pixel_codes.h"

namespace qk {

// How a convolution's weights lie in a matrix: by kernel position (tap), each with a group's channels.
struct PatchLayout {
  int64_t channels;
  bool contiguous;  // no zeros lie between the matrix's blocks, and under a chunk of them after the last
  bool per_image;   // quantized inputs have one scale an image, and not one a pixel and block
};

class Patches {
 public:
  // `matrix` is any of the groups', which are alike. `scales` has one for each image where it is `per_image`,
  // unless `x` is int8, and so has the matrix's static scale.
  Patches(Pool& pool, const Matrix& matrix, const PatchLayout& layout, const Sweep& sweep, const Tensor& x,
          std::vector<ImageScale> scales);

  // One group of rows, from `rows` output pixels on from `place`, for the channels of a convolution's `part`.
  void fill(Place place, int rows, int64_t part, uint8_t* group) const;

  // The pixels that `fill` will read for a later group, and has not read for the line above.
  Stretch source(Place place, int64_t rows) const;

 private:
  void gather(Place place, int rows, int64_t part, uint8_t* group) const;
  RowScales scales_of(Place place) const;
  // The pixels under a group's windows, as [tap][row]. Rows past the last repeat it.
  template <class T>
  const T* const* pixels_under(Place place, int rows, const T* x, const T* padding) const;
  void copy_patch(const Place& place, int64_t part, float* out) const;

  const Matrix& matrix_;
  const PatchLayout layout_;
  const Sweep& sweep_;
  const Tensor& x_;
  const std::vector<ImageScale> scales_;
  const bool aligned_;              // each tap is whole chunks
  const std::vector<float> zeros_;  // a pixel of padding
  const std::vector<int8_t> zero_codes_;
  std::vector<int64_t> tap_offsets_;  // from the first pixel of a window that lies inside the image
  std::optional<PixelCodes> codes_;
};

}  // namespace qk
