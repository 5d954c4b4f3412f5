// The gated delta net, as the protocol's DeltaNetSpec defines it.
#pragma once

#include "drivers/rows.h"

namespace qk {

struct DeltaNet {
  void check() const;
  int64_t channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  int64_t history_floats() const { return (conv.shape[0] - 1) * channels(); }
  int64_t state_floats() const { return history_floats() + value_heads * key_dim * value_dim; }

  int64_t key_heads, value_heads, key_dim, value_dim;
  Tensor conv, decay_rates, dt_bias;
  Norm norm;
};

Tensor delta_net(const Engine& engine, const Tensor& x, const Tensor& gates, const DeltaNet& layer,
                 const Tensor& offsets, const OptionalTensor& state);

}  // namespace qk
