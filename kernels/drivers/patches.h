// The rows of a convolution's matrix product: for each output pixel, the inputs under its window.
//
// They exist only as groups, for one task's pixels. Where windows overlap, pixels are rounded once beforehand, into
// groups of their own, and codes are gathered from those.
#pragma once

#include "drivers/image_inputs.h"
#include "drivers/matrix.h"

namespace qk {

// How a kernel's weights lie in a matrix: tap after tap, each with a group's channels and then zeros up to `tap_width`.
struct PatchLayout {
  int64_t channels;
  int64_t tap_width;
  bool per_image;  // rounded inputs have one scale an image, and not one a pixel and block
};

class Patches {
 public:
  // `matrix` is any of the groups', which are alike. `scales` has one for each image, or none.
  Patches(Pool& pool, const Matrix& matrix, const PatchLayout& layout, const Sweep& sweep, const float* x,
          std::vector<ImageScale> scales);

  // One group of rows, from `rows` output pixels on from `place`, for the channels of a convolution's `part`.
  void fill(Place place, int rows, int64_t part, uint8_t* group) const;

 private:
  void round_pixels(Pool& pool);
  RowScales scales_of(int64_t first_pixel, int64_t pixels_per_image) const;
  template <int kRowBytes>
  void gather_codes(const Place& place, int64_t part, uint8_t* group, int row) const;
  void gather_floats(const Place& place, int64_t part, float* out) const;
  void copy_patch(const Place& place, int64_t part, float* out) const;

  const Matrix& matrix_;
  const PatchLayout layout_;
  const Sweep& sweep_;
  const float* x_;
  const std::vector<ImageScale> scales_;
  const bool unpadded_;  // the matrix has no zeros between or after its blocks
  const bool aligned_;   // each tap is whole chunks too

  Rounding pixel_rounding_;
  int64_t pixel_block_bytes_ = 0;
  int64_t first_blank_ = 0;  // after the images' pixels comes a pixel of zeros for each image
  Buffer pixel_groups_;
};

}  // namespace qk
