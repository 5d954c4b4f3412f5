#include "drivers/weights.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace qk {
namespace {

Tensor checked_matrix(Tensor values) {
  require(values.rank() == 2 && values.size() > 0, "A weight must be a matrix with values, not shape ", values.shape,
          ".");
  return values;
}

Storage float_storage(Dtype dtype) {
  if (dtype == Dtype::f16) return Storage::f16;
  if (dtype == Dtype::bf16) return Storage::bf16;
  require(dtype == Dtype::f32, "A float weight is f32, f16 or bf16.");
  return Storage::f32;
}

}  // namespace

Weights::Weights(Tensor floats)
    : values(checked_matrix(std::move(floats))), storage(float_storage(values.dtype)), block(width()) {}

Weights::Weights(Tensor codes, Tensor scales, OptionalTensor zero_points, int64_t block, int bits,
                 OptionalTensor offsets)
    : values(checked_matrix(std::move(codes))),
      scales(std::move(scales)),
      zero_points(std::move(zero_points)),
      offsets(std::move(offsets)),
      storage(bits == 4 ? Storage::int4 : Storage::int8),
      block(std::min(block, width())) {
  require(block > 0 && (bits == 4 || bits == 8), "Quantized values have 4 or 8 bits, and blocks at least one value.");
  values.expect(Dtype::i8);
  const Shape grid{rows(), blocks()};
  this->scales.expect(this->scales.dtype == Dtype::f16 ? Dtype::f16 : Dtype::f32, grid);
  if (this->zero_points) this->zero_points->expect(Dtype::i8, grid);
  if (this->offsets) this->offsets->expect(Dtype::f32, grid);
}

void Transform::check_width(int64_t width) const {
  if (multipliers) {
    multipliers->expect(Dtype::f32, {width});
  } else {
    const bool power_of_two = rotation > 1 && (rotation & (rotation - 1)) == 0;
    require(power_of_two && width % rotation == 0, "A Hadamard rotation of ", rotation, " does not fit ", width,
            " inputs.");
  }
}

const float* transform(const FloatKernels& kernels, std::span<const Transform> steps, const float* x, float* y,
                       int64_t width) {
  const auto next_row = reinterpret_cast<std::uintptr_t>(x + width);
  for (auto step = steps.begin(); step != steps.end(); ++step, x = y) {
    const float* multipliers = floats_or_null(step->multipliers);
    // SmoothQuant scaling is fused into a Hadamard rotation that follows it.
    if (multipliers && step + 1 != steps.end() && !step[1].multipliers) ++step;
    if (step->multipliers) {
      kernels.multiply(x, multipliers, y, width);
    } else {
      kernels.hadamard(x, multipliers, y, width, step->rotation, float(1 / std::sqrt(double(step->rotation))),
                       next_row);
    }
  }
  return x;
}

}  // namespace qk
