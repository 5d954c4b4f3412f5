// A convolution over NHWC images, as a matrix product for each group of channels.
#pragma once

#include "drivers/patches.h"

namespace qk {

class Conv {
 public:
  // `weights` and `biases` have an entry for each group, and all weights are of one kind and shape.
  Conv(const Engine& engine, const std::vector<Weights>& weights, const std::vector<OptionalTensor>& biases,
       InputPlan plan, const Window& window, int64_t channels, bool blocked);

  Tensor run(const Engine& engine, const Tensor& x, Activation activation, const OptionalTensor& residual) const;

 private:
  void multiply(Pool& pool, const Sweep& sweep, const Tensor& x, const Destination& whole) const;

  std::shared_ptr<std::vector<Matrix>> parts_;
  InputPlan plan_;
  Window window_;
  PatchLayout layout_;
};

}  // namespace qk
