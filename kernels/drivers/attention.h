// Softmax attention, as the protocol's AttentionSpec defines it. No tokens x tokens matrix is ever held.
#pragma once

#include <optional>

#include "drivers/rows.h"

namespace qk {

struct Attention {
  void check() const;

  int64_t heads, kv_heads, head_dim;
  double scale;
  bool causal;
  std::optional<int64_t> window;
  OptionalTensor frequencies;
  double rotary_gain;
  std::optional<Norm> query_norm, key_norm;
  OptionalTensor relative_bias;
  std::optional<int64_t> lookahead;
  double softcap;  // 0 for none
  OptionalTensor sinks;
};

// For each sequence and KV head, keys and values packed as the panels of attention's two matmuls.
struct KvCache {
  KvCache(const Engine& engine, const Attention& layer, int64_t sequences, int64_t capacity);

  int64_t sequences, capacity, kv_heads, head_dim;
  int lanes;
  Buffer data;  // reused memory, since fresh pages would cost a prompt several percent
  std::shared_ptr<std::vector<std::atomic<int64_t>>> lengths;  // of each sequence; what lies past it is not set
};

Tensor attention(const Engine& engine, const Tensor& qkv, const Attention& layer, const Tensor& offsets,
                 const Tensor& positions, const std::optional<KvCache>& cache, const OptionalTensor& key_counts);

}  // namespace qk
