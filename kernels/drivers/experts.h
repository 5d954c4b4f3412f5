// A mixture of experts in one operation, with its routing, so that a recorded step can hold it.
#pragma once

#include "drivers/linear.h"

namespace qk {

// As `nn.Experts` describes it. Each expert is down(gate_up(x)).
struct Experts {
  Experts(std::vector<SharedMatrix> gate_ups, std::vector<SharedMatrix> downs, Activation activation, int64_t top_k,
          bool normalize, std::vector<double> scales);

  const std::vector<SharedMatrix> gate_ups, downs;
  const Activation activation;
  const int64_t top_k;
  const bool normalize;
  const std::vector<double> scales;
};

Tensor experts(const Engine& engine, const Tensor& x, const Tensor& logits, const Experts& layer);

}  // namespace qk
