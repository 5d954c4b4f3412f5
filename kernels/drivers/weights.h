// A layer's weights and input plan as they arrive, before any packing.
#pragma once

#include <span>
#include <vector>

#include "runtime/tensor.h"

namespace qk {

// A row-major matrix: floats, or int8 codes with a scale, and perhaps a zero point or offset, for each block of a row.
struct Weights {
  explicit Weights(Tensor floats);
  Weights(Tensor codes, Tensor scales, OptionalTensor zero_points, int64_t block, int bits, OptionalTensor offsets);

  bool quantized() const { return storage == Storage::int8 || storage == Storage::int4; }
  int64_t rows() const { return values.shape[0]; }
  int64_t width() const { return values.shape[1]; }
  int64_t blocks() const { return ceil_div(width(), block); }

  Tensor values;
  Tensor scales;
  OptionalTensor zero_points;
  OptionalTensor offsets;  // floats that are added to the scaled codes
  Storage storage;
  int64_t block;  // at most the width
};

// SmoothQuant scaling if it has multipliers, and otherwise a Hadamard rotation.
struct Transform {
  OptionalTensor multipliers;
  int rotation = 0;

  void check_width(int64_t width) const;
};

// Returns `y`, which may be `x`, or `x` itself with no steps. A Hadamard rotation prefetches half of the next row.
const float* transform(const FloatKernels& kernels, std::span<const Transform> steps, const float* x, float* y,
                       int64_t width);

struct InputPlan {
  std::vector<Transform> transforms;
  bool quantized = false;
  bool affine = false;
  std::optional<float> scale;  // given where it is static
  int32_t zero_point = 0;
  int64_t shared_blocks = 1;  // so many consecutive blocks share one dynamic scale
};

}  // namespace qk
