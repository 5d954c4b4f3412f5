// What the attention kernels share. quantkit/backends/cuda/attention.py mirrors these structs.
#pragma once
#include "common.cuh"

struct Attention {
  const float* relative_bias;  // [heads, 2 * reach + 1], or null
  const float* sinks;          // [heads], or null
  int heads, kv_heads, head_dim, window, max_distance;
  int lookahead;  // how many keys past its own a query sees, or -1 for all
  float scale, softcap;

  INLINE int input_width() const { return (heads + 2 * kv_heads) * head_dim; }

  // The keys that the query at `position` sees are those from `first_seen` up to `end_seen`, of `keys`.
  INLINE int first_seen(int position) const { return window ? max(position - window + 1, 0) : 0; }
  INLINE int end_seen(int position, int keys) const {
    return lookahead < 0 ? keys : min(position + 1 + lookahead, keys);
  }

  INLINE float score(float dot) const { return softcap ? softcap * tanhf(dot * scale / softcap) : dot * scale; }
  // What a head's sink adds to the softmax's denominator, where the score `largest` weighs 1.
  INLINE float sink_weight(int head, float largest) const { return sinks ? expf(sinks[head] - largest) : 0.f; }

  INLINE float bias(int head, int distance) const {
    return relative_bias[head * (2 * max_distance + 1) + max_distance +
                         min(max(distance, -max_distance), max_distance)];
  }
};

struct Batch {
  const int *offsets, *positions;
  const int* key_counts;  // how many of each sequence's first tokens are keys, or null for all
  float* cache;           // [sequences, keys and values, capacity, kv_heads, head_dim], or null
  int count, capacity;

  INLINE int sequence_of(int token) const {
    int low = 0;
    for (int high = count - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (offsets[middle] <= token) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  INLINE float* cached(const Attention& layer, int sequence, int side, int position, int kv_head) const {
    return cache + (((i64(sequence) * 2 + side) * capacity + position) * layer.kv_heads + kv_head) * layer.head_dim;
  }
};

// One head's view of one sequence: `length` queries from row `start`, the first of which is at key `past`.
struct Context {
  const float *queries, *keys, *values;
  int start, length, past, key_count, key_stride;

  INLINE Context(const float* qkv, const Attention& layer, const Batch& batch, int sequence, int head) {
    const int kv_head = head / (layer.heads / layer.kv_heads);
    start = batch.offsets[sequence], length = batch.offsets[sequence + 1] - start;
    const float* row = qkv + i64(start) * layer.input_width();
    queries = row + head * layer.head_dim;
    if (batch.cache) {
      past = min(max(batch.positions[start], 0), batch.capacity), key_count = min(past + length, batch.capacity);
      keys = batch.cached(layer, sequence, 0, 0, kv_head), values = batch.cached(layer, sequence, 1, 0, kv_head);
      key_stride = layer.kv_heads * layer.head_dim;
    } else {
      key_count = batch.key_counts ? min(max(batch.key_counts[sequence], 1), length) : length;
      past = 0, key_stride = layer.input_width();
      keys = row + (layer.heads + kv_head) * layer.head_dim, values = keys + layer.kv_heads * layer.head_dim;
    }
  }
};

// What to subtract from scores before exp: their maximum, or zero while all are masked.
INLINE float shift_for(float largest) { return largest == -infinity() ? 0.f : largest; }
