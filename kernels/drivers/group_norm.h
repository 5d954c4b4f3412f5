// Group norm over [batch, any axes, channels], and its gradients. Statistics are kept in float64.
#pragma once

#include <tuple>

#include "runtime/engine.h"

namespace qk {

struct GroupNorm {
  int64_t groups;
  OptionalTensor weight;
  OptionalTensor bias;
  double eps;
};

Tensor group_norm(const Engine& engine, const Tensor& x, const GroupNorm& layer);

// The gradients of the input, the weight and the bias.
std::tuple<Tensor, Tensor, Tensor> group_norm_backward(const Engine& engine, const Tensor& x, const Tensor& dy,
                                                       const GroupNorm& layer);

}  // namespace qk
