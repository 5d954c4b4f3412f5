// What an instruction set provides for attention. Like isa/table.h, it defines no function.
#pragma once

#include "isa/table.h"

namespace qk {

// Keys are taken this many at a time, from position 0, so that a group's scores stay in the first-level cache.
constexpr int64_t kKeySlab = 256;

// One KV head of one sequence, as the panels of attention's two matmuls. A panel is `width` = 2 * lanes floats wide.
struct History {
  float* keys;    // [key panel][head_dim][width]
  float* values;  // [dimension panel][key][width]
  int64_t room;   // keys, in whole panels
  int64_t head_dim;
};

// Up to a panel of consecutive keys and values, which lie in one panel of the KV cache.
struct NewKeys {
  const float *keys, *values;
  int64_t key_stride, value_stride;
  int64_t first;
  int count;
};

// The online softmax, in base 2, of up to 12 queries. The keys that they see must not move back from row to row.
struct QueryGroup {
  int rows;
  bool started;
  float* queries;  // a group of float inputs
  float* outputs;  // [dimension panel][12][width]
  int64_t first_seen[kGroupRows], end_seen[kGroupRows];
  // Where `max_distance` is not negative, a score gains bias[clamp(key - own, -reach, reach)].
  int64_t max_distance, own[kGroupRows];
  const float* bias[kGroupRows];
  float softcap;                          // in base 2; 0 for none
  float peaks[kMostLanes];                // the largest score so far
  float totals[kGroupRows * kMostLanes];  // [12][lanes]: the sum of the weights so far
};

// One token's queries, over `count` keys and values that are rows of [heads][head_dim].
struct QueryOverRows {
  const float *queries, *keys, *values;
  int64_t count, heads, head_dim;
  float scale;
  float* scratch;  // [heads][count]
  float* sums;     // [heads][head_dim + 2]: the weighted values, the largest score, and the sum of the weights
};

struct AttentionKernels {
  // Writes `count` cosines and then `count` sines of float32(position * frequency), each times `gain`.
  void (*cos_sin)(int64_t position, const float* frequencies, int64_t count, double gain, float* cos_sin);
  // RoPE: rotates elements i and i + count of a head. `y` may be `x`.
  void (*rope)(const float* cos_sin, int64_t count, const float* x, float* y, int64_t head_dim);
  // Keys that begin a panel clear the rest of it.
  void (*remember)(const History&, const NewKeys&);
  void (*set_query)(const QueryGroup&, int row, const float* query, int64_t head_dim, float gain);
  // Adds the slab of keys that starts at `slab` to the online softmax. `scratch` holds 2 * 12 * kKeySlab floats. Each
  // of its two matmuls prefetches one of `prefetches`.
  void (*advance)(QueryGroup&, const History&, int64_t slab, float* scratch, Scattered (&prefetches)[2]);
  // `sink_weight` joins the softmax's denominator, where the largest score weighs 1.
  void (*result)(const QueryGroup&, int row, int64_t head_dim, float sink_weight, float* out);
  void (*over_rows)(const QueryOverRows&);
};

}  // namespace qk
