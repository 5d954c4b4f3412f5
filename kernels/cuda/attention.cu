// QK norm, RoPE and the KV cache write, and attention for a few queries, with the keys split among warps (split-KV).
#include "attention.cuh"

struct HeadNorm {
  const float *weight, *bias;
  int present;
  float eps;
};

struct Rotary {
  const float* frequencies;
  int count;
  float gain;
};

// A warp applies the QK norm and RoPE to one head of one token. It writes to `placed`, or K and V to the cache if any.
KERNEL void norm_and_rope(const float* qkv, float* placed, int tokens, Attention layer, Batch batch, Rotary rotary,
                          HeadNorm query_norm, HeadNorm key_norm) {
  enter();
  const int all_heads = layer.heads + 2 * layer.kv_heads, lane = threadIdx.x % 32, size = layer.head_dim;
  const i64 warp = thread_index() / 32;
  if (warp >= i64(tokens) * all_heads) return;
  const int token = warp / all_heads, kv_head = warp % all_heads - layer.heads, position = batch.positions[token];
  const bool is_value = kv_head >= layer.kv_heads;
  const float* from = qkv + warp * size;
  float* to = placed + warp * size;
  if (batch.cache && kv_head >= 0) {
    if (position < 0 || position >= batch.capacity) return;
    to = batch.cached(layer, batch.sequence_of(token), is_value, position, kv_head % layer.kv_heads);
  }
  const HeadNorm norm = is_value ? HeadNorm() : kv_head < 0 ? query_norm : key_norm;
  float inverse = 1.f;
  if (norm.present) {
    double sum_squares = 0;
    for (int i = lane; i < size; i += 32) sum_squares += double(from[i]) * from[i];
    inverse = rsqrt(across_lanes(sum_squares, Sum()) / size + norm.eps);
  }
  const auto normed = [&](int i) {
    return from[i] * inverse * (norm.weight ? norm.weight[i] : 1.f) + (norm.bias ? norm.bias[i] : 0.f);
  };
  const int half = is_value ? 0 : rotary.count;
  // Two loads come before any store, since each store would hold up the loads after it.
  for (int i = lane; i < half; i += 64) {
    const int at[2] = {i, i + 32 < half ? i + 32 : i};
    float first[2], second[2], angles[2];
    UNROLL for (int n = 0; n < 2; ++n) {
      first[n] = normed(at[n]), second[n] = normed(at[n] + half);
      angles[n] = __fmul_rn(position, rotary.frequencies[at[n]]);
    }
    UNROLL for (int n = 0; n < 2; ++n) {
      float sine, cosine;
      sincosf(angles[n], &sine, &cosine);
      sine *= rotary.gain, cosine *= rotary.gain;
      to[at[n]] = first[n] * cosine - second[n] * sine, to[at[n] + half] = second[n] * cosine + first[n] * sine;
    }
  }
  for (int i = 2 * half + lane; i < size; i += 128) {
    float rest[4];
    UNROLL for (int n = 0; n < 4; ++n) rest[n] = normed(min(i + 32 * n, size - 1));
    UNROLL for (int n = 0; n < 4; ++n) {
      if (i + 32 * n < size) to[i + 32 * n] = rest[n];
    }
  }
}

constexpr int WARPS = 4, SLICE = 32 * WARPS;
constexpr int KEYS = 8;  // keys that a warp has in flight

// A softmax-weighted sum over some keys, for one slice of a head, not yet divided by `total`.
struct Partial {
  float largest, total, sums[SLICE];
};

// Merges element `at` of several partial results.
template <int Most>
INLINE float merged(const Partial* parts, int count, int at, float& largest, float& total) {
  float tops[Most], totals[Most], sums[Most], sum = 0.f;
  largest = -infinity(), total = 0.f;
  UNROLL for (int i = 0; i < Most; ++i) {
    const Partial& own = parts[min(i, count - 1)];
    tops[i] = own.largest, totals[i] = own.total, sums[i] = own.sums[at];
    largest = fmaxf(largest, tops[i]);
  }
  UNROLL for (int i = 0; i < Most; ++i) {
    const float weight = expf(tops[i] - shift_for(largest));
    if (i < count) total = fmaf(weight, totals[i], total), sum = fmaf(weight, sums[i], sum);
  }
  return sum;
}

// The grid is [tokens x heads, slices of a head, splits of the keys], and so is `partials`.
KERNEL void __launch_bounds__(SLICE) attend_split(const float* qkv, Partial* partials, Attention layer, Batch batch) {
  __shared__ Partial shares[WARPS];
  enter();
  const int token = blockIdx.x / layer.heads, head = blockIdx.x % layer.heads, size = layer.head_dim;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Context context(qkv, layer, batch, batch.sequence_of(token), head);
  const float* query = context.queries + i64(token - context.start) * layer.input_width();
  const int position = context.past + token - context.start, end = layer.end_seen(position, context.key_count);
  float largest = -infinity(), total = 0.f, sums[4] = {};
  for (int first = layer.first_seen(position) + (blockIdx.z * WARPS + warp) * KEYS; first < end;
       first += gridDim.z * WARPS * KEYS) {
    float scores[KEYS] = {}, values[KEYS][4];
    const auto row = [&](int k) { return i64(min(first + k, end - 1)) * context.key_stride; };
    UNROLL for (int n = 0; n < 4 * KEYS; ++n) {
      values[n / 4][n % 4] = context.values[row(n / 4) + min(int(blockIdx.y) * SLICE + n % 4 * 32 + lane, size - 1)];
    }
    ROLLED for (int base = lane; base < size; base += SLICE) {
      UNROLL for (int n = 0; n < 4; ++n) {
        const int at = min(base + 32 * n, size - 1);
        const float own = base + 32 * n < size ? query[at] : 0.f;
        UNROLL for (int k = 0; k < KEYS; ++k) scores[k] = fmaf(own, context.keys[row(k) + at], scores[k]);
      }
    }
    const float before = largest;
    UNROLL for (int k = 0; k < KEYS; ++k) {
      scores[k] = layer.score(across_lanes(scores[k], Sum()));
      if (layer.relative_bias) scores[k] += layer.bias(head, first + k - position);
      if (first + k >= end) scores[k] = -infinity();
      largest = fmaxf(largest, scores[k]);
    }
    const float shift = shift_for(largest), decay = expf(before - shift);
    total *= decay;
    UNROLL for (int n = 0; n < 4; ++n) sums[n] *= decay;
    UNROLL for (int k = 0; k < KEYS; ++k) {
      const float weight = expf(scores[k] - shift);
      total += weight;
      UNROLL for (int n = 0; n < 4; ++n) sums[n] = fmaf(weight, values[k][n], sums[n]);
    }
  }
  if (lane == 0) shares[warp].largest = largest, shares[warp].total = total;
  UNROLL for (int n = 0; n < 4; ++n) shares[warp].sums[32 * n + lane] = sums[n];
  __syncthreads();
  Partial& result = partials[(i64(blockIdx.x) * gridDim.y + blockIdx.y) * gridDim.z + blockIdx.z];
  result.sums[threadIdx.x] = merged<WARPS>(shares, WARPS, threadIdx.x, largest, total);
  if (threadIdx.x == 0) result.largest = largest, result.total = total;
}

constexpr int HEADS = 32 / KEYS, GROUP_WARPS = 8;

// The sums over all lanes of 32 values. Lane i gets that of value i.
INLINE float transposed_sums(float (&v)[32]) {
  UNROLL for (int half = 16; half; half /= 2) {
    const bool upper = threadIdx.x & half;
    UNROLL for (int i = 0; i < 16; ++i) {
      if (i < half) v[i] = (upper ? v[i + half] : v[i]) + __shfl_xor_sync(ALL_LANES, upper ? v[i] : v[i + half], half);
    }
  }
  return v[0];
}

// `attend_split` for heads of one slice and whole vectors. Up to four heads share the keys and values that are read.
// A lane holds one vector of each, and the score of head lane / 8 for key lane % 8.
// The grid is [tokens x KV heads x sets of four heads, splits of the keys].
KERNEL void __launch_bounds__(32 * GROUP_WARPS, 2)
    attend_grouped(const float* qkv, Partial* partials, Attention layer, Batch batch) {
  __shared__ Partial shares[HEADS][GROUP_WARPS];
  const int group = layer.heads / layer.kv_heads, sets = ceil_div(group, HEADS), set = blockIdx.x % sets;
  const int token = blockIdx.x / sets / layer.kv_heads, kv_head = blockIdx.x / sets % layer.kv_heads;
  const int head = kv_head * group + set * HEADS, heads = min(group - set * HEADS, HEADS);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int offset = (warp * gridDim.y + blockIdx.y) * KEYS, step = gridDim.y * GROUP_WARPS * KEYS;
  enter();
  const Context context(qkv, layer, batch, batch.sequence_of(token), head);
  const int position = context.past + token - context.start, end = layer.end_seen(position, context.key_count);
  const auto vector = [&](const float* row) {
    return 4 * lane < layer.head_dim ? ((const float4*)row)[lane] : make_float4(0.f, 0.f, 0.f, 0.f);
  };
  float4 queries[HEADS];
  UNROLL for (int h = 0; h < HEADS; ++h) {
    queries[h] = vector(qkv + i64(token) * layer.input_width() + (head + min(h, heads - 1)) * layer.head_dim);
  }
  float largest = -infinity(), total = 0.f, sums[HEADS][4] = {};
  ROLLED for (int first = layer.first_seen(position) + offset; first < end; first += step) {
    float4 keys[KEYS], values[KEYS];
    UNROLL for (int k = 0; k < KEYS; ++k) {
      const i64 row = i64(min(first + k, end - 1)) * context.key_stride;
      keys[k] = vector(context.keys + row), values[k] = vector(context.values + row);
    }
    float dots[HEADS * KEYS];
    UNROLL for (int k = 0; k < KEYS; ++k) {
      UNROLL for (int h = 0; h < HEADS; ++h) {
        const float4 &a = queries[h], &b = keys[k];
        dots[h * KEYS + k] = a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
      }
    }
    const int key = first + lane % KEYS;
    float score = layer.score(transposed_sums(dots));
    if (layer.relative_bias) score += layer.bias(head + min(lane / KEYS, heads - 1), key - position);
    if (key >= end) score = -infinity();
    const float top = across_lanes(larger(largest, score), Largest(), KEYS);
    const float decay = expf(largest - shift_for(top)), weight = expf(score - shift_for(top));
    largest = top, total = fmaf(total, decay, weight);
    UNROLL for (int h = 0; h < HEADS; ++h) {
      const float own_decay = __shfl_sync(ALL_LANES, decay, h * KEYS);
      UNROLL for (int n = 0; n < 4; ++n) sums[h][n] *= own_decay;
      UNROLL for (int k = 0; k < KEYS; ++k) {
        const float own_weight = __shfl_sync(ALL_LANES, weight, h * KEYS + k);
        UNROLL for (int n = 0; n < 4; ++n) sums[h][n] = fmaf(own_weight, part(values[k], n), sums[h][n]);
      }
    }
  }
  total = across_lanes(total, Sum(), KEYS);
  if (lane % KEYS == 0) shares[lane / KEYS][warp].largest = largest, shares[lane / KEYS][warp].total = total;
  UNROLL for (int n = 0; n < 4 * HEADS; ++n) shares[n / 4][warp].sums[4 * lane + n % 4] = sums[n / 4][n % 4];
  __syncthreads();
  for (int h = threadIdx.x / SLICE, at = threadIdx.x % SLICE; h < heads; h += blockDim.x / SLICE) {
    Partial& result = partials[(i64(token) * layer.heads + head + h) * gridDim.y + blockIdx.y];
    result.sums[at] = merged<GROUP_WARPS>(shares[h], GROUP_WARPS, at, largest, total);
    if (at == 0) result.largest = largest, result.total = total;
  }
}

// The grid is [tokens x heads, slices of a head]. There are at most 16 splits.
KERNEL void __launch_bounds__(SLICE) join_splits(const Partial* partials, float* y, int splits, Attention layer) {
  enter();
  const int head_dim = layer.head_dim;
  const Partial* own = partials + (i64(blockIdx.x) * gridDim.y + blockIdx.y) * splits;
  const int at = blockIdx.y * SLICE + threadIdx.x;
  float largest, total;
  const float sum = merged<16>(own, splits, threadIdx.x, largest, total);
  if (at < head_dim)
    y[i64(blockIdx.x) * head_dim + at] = sum / (total + layer.sink_weight(blockIdx.x % layer.heads, largest));
}
