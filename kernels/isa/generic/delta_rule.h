// The gated delta rule's recurrence. The state's columns are independent, so a strip of them runs through all tokens.
#pragma once

#include "isa/generic/math.h"

namespace qk {
namespace {

// `kVectors` vectors of columns from `column` on, each of `count` floats.
template <int kVectors>
QK_INLINE void delta_strip(const DeltaRule& head, int64_t column, int64_t count) {
  float* const state = head.state + column;
  const int64_t rows = head.key_dim, width = head.value_dim;
  for (int64_t token = 0; token < head.tokens; ++token) {
    const float *query = head.queries + token * head.stride, *key = head.keys + token * head.stride;
    const Floats decay = splat(head.decays[token]), beta = splat(head.betas[token]);
    Floats delta[kVectors], out[kVectors];
    for (int at = 0; at < kVectors; ++at) delta[at] = out[at] = splat(0.0f);
    for (int64_t row = 0; row < rows; ++row) {
      QK_UNROLL
      for (int at = 0; at < kVectors; ++at) {
        delta[at] = fma(splat(key[row]), load_some(state + row * width + at * kLanes, count), delta[at]);
      }
    }
    for (int at = 0; at < kVectors; ++at) {
      delta[at] =
          (load_some(head.values + token * head.stride + column + at * kLanes, count) - decay * delta[at]) * beta;
    }
    for (int64_t row = 0; row < rows; ++row) {
      const Floats own_key = splat(key[row]), own_query = splat(query[row]);
      QK_UNROLL
      for (int at = 0; at < kVectors; ++at) {
        float* place = state + row * width + at * kLanes;
        const Floats updated = fma(own_key, delta[at], decay * load_some(place, count));
        store_some(place, updated, count);
        out[at] = fma(own_query, updated, out[at]);
      }
    }
    for (int at = 0; at < kVectors; ++at) store_some(head.out + token * width + column + at * kLanes, out[at], count);
  }
}

void delta_rule(const DeltaRule& head) {
  int64_t column = 0;
  for (; column + 4 * kLanes <= head.value_dim; column += 4 * kLanes) delta_strip<4>(head, column, kLanes);
  for (; column < head.value_dim; column += kLanes) delta_strip<1>(head, column, head.value_dim - column);
}

}  // namespace
}  // namespace qk
