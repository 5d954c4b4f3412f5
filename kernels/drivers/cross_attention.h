// Cross-attention in decoding, where each sequence has one query, and its keys and values lie token after token.
#pragma once

#include "runtime/engine.h"

namespace qk {

// `queries` are [sequences, heads, head size], and `keys` and `values` are [tokens, heads, head size].
Tensor cross_attention(const Engine& engine, const Tensor& queries, const Tensor& keys, const Tensor& values,
                       const Tensor& key_offsets, float scale);

}  // namespace qk
