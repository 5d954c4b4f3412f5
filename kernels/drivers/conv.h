// A convolution over NHWC images, as an implicit GEMM for each group of channels.
#pragma once

#include "drivers/patches.h"

namespace qk {

class Conv {
 public:
  // `weights` and `biases` have an entry for each group, and all weights are of one kind and shape.
  Conv(const Engine& engine, const std::vector<Weights>& weights, const std::vector<OptionalTensor>& biases,
       InputPlan plan, const Window& window, int64_t channels, bool blocked);

  // A layer with one input scale an image also gives its result's `ImageRanges`, which it finds while the values are
  // in the cache. Passed on as `x_ranges`, they spare the next such layer a pass over its input.
  // With `allow_in_place`, the result may overwrite `residual`, which is then read and written in one pass.
  //
  // `x` may be int8 with this layer's static scale, and `residual` with that of `residual_plan`. With `output_plan`,
  // the result is int8 with its static scale, unless that cannot be done or a value is not finite.
  std::pair<Tensor, OptionalTensor> run(const Engine& engine, const Tensor& x, const OptionalTensor& x_ranges,
                                        Activation activation, const OptionalTensor& residual, bool allow_in_place,
                                        const std::optional<InputPlan>& residual_plan,
                                        const std::optional<InputPlan>& output_plan) const;

  bool takes_int8() const;
  // Whether it can add an int8 residual, and write an int8 result.
  bool has_int8_epilogue(Activation activation) const;

 private:
  void compute(Pool& pool, const Tensor& x, const OptionalTensor& x_ranges, const Destination& whole,
               ImageRanges* ranges) const;
  void multiply(Pool& pool, const Sweep& sweep, const Patches& patches, const Destination& whole,
                ImageRanges* ranges) const;

  std::shared_ptr<std::vector<Matrix>> parts_;
  InputPlan plan_;
  Window window_;
  int64_t channels_;  // of a group. The layout has more where a tap's last block is filled up with zeros
  PatchLayout layout_;
};

}  // namespace qk
