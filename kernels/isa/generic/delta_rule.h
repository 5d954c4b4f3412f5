// The gated delta rule's recurrence. The state's columns are independent, so a strip of them runs through all tokens.
#pragma once

#include "isa/generic/math.h"

namespace qk {
namespace {

// `kVectors` vectors of columns from `column` on, each of `count` floats. One pass over the strip updates it for a
// token and reads it with the next token's key. Between tokens it lies in the scratch, where its rows share no cache
// set.
template <int kVectors>
QK_INLINE void delta_strip(const DeltaRule& given, int64_t column, int64_t count) {
  const DeltaRule head = given;
  const int64_t rows = head.key_dim, width = head.value_dim;
  float* from = head.state + column;
  int64_t from_stride = width;
  Floats read[kVectors];
  for (Floats& sum : read) sum = splat(0.0f);
  for (int64_t row = 0; row < rows; ++row) {
    QK_UNROLL
    for (int at = 0; at < kVectors; ++at) {
      read[at] = fma(splat(head.keys[row]), load_some(from + row * width + at * kLanes, count), read[at]);
    }
  }
  for (int64_t token = 0; token < head.tokens; ++token) {
    const bool last = token + 1 == head.tokens;
    const float *query = head.queries + token * head.stride, *key = head.keys + token * head.stride;
    const float *next_key = last ? key : key + head.stride, *values = head.values + token * head.stride + column;
    float* const to = last ? head.state + column : head.scratch;
    const int64_t to_stride = last ? width : kVectors * kLanes;
    const Floats decay = splat(head.decays[token]), beta = splat(head.betas[token]);
    Floats delta[kVectors], out[kVectors];
    QK_UNROLL
    for (int at = 0; at < kVectors; ++at) {
      delta[at] = (load_some(values + at * kLanes, count) - decay * read[at]) * beta;
      read[at] = out[at] = splat(0.0f);
    }
    const auto fetch_later = [&](const float* x) {
      fetch_line(reinterpret_cast<std::uintptr_t>(x) + 2 * head.stride * sizeof *x);
    };
    for (int64_t row = 0; row < rows; row += kChunk) fetch_later(query + row), fetch_later(key + row);
    for (int at = 0; at < kVectors; ++at) fetch_later(values + at * kLanes);
    for (int64_t row = 0; row < rows; ++row) {
      const Floats own_key = splat(key[row]), own_query = splat(query[row]), later_key = splat(next_key[row]);
      QK_UNROLL
      for (int at = 0; at < kVectors; ++at) {
        const Floats updated =
            fma(own_key, delta[at], decay * load_some(from + row * from_stride + at * kLanes, count));
        store_some(to + row * to_stride + at * kLanes, updated, count);
        out[at] = fma(own_query, updated, out[at]);
        read[at] = fma(later_key, updated, read[at]);
      }
    }
    for (int at = 0; at < kVectors; ++at) store_some(head.out + token * width + column + at * kLanes, out[at], count);
    from = to, from_stride = to_stride;
  }
}

void delta_rule(const DeltaRule& head) {
  int64_t column = 0;
  for (; column + 4 * kLanes <= head.value_dim; column += 4 * kLanes) delta_strip<4>(head, column, kLanes);
  for (; column < head.value_dim; column += kLanes) delta_strip<1>(head, column, head.value_dim - column);
}

}  // namespace
}  // namespace qk
