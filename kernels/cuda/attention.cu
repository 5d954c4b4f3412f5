// Placing queries and keys at their positions, and attention for a few queries, whose keys many warps share out.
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

// A warp norms and turns one head of one token, into `placed` or, for keys and values, into the cache if there is one.
KERNEL void place_heads(const float* qkv, float* placed, int tokens, Attention layer, Batch batch, Rotary rotary,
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
    double energy = 0;
    for (int i = lane; i < size; i += 32) energy += double(from[i]) * from[i];
    inverse = rsqrt(across_lanes(energy, Sum()) / size + norm.eps);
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
constexpr int KEYS = 8;  // that a warp has in flight

// A softmax-weighted sum over some keys, for one slice of a head, not yet divided by `total`.
struct Partial {
  float largest, total, sums[SLICE];
};

// Element `at` of several partial results, as one.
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
      scores[k] = across_lanes(scores[k], Sum()) * layer.scale;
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

// The grid is [tokens x heads, slices of a head]. There are at most 16 splits.
KERNEL void __launch_bounds__(SLICE) join_splits(const Partial* partials, float* y, int splits, int head_dim) {
  enter();
  const Partial* own = partials + (i64(blockIdx.x) * gridDim.y + blockIdx.y) * splits;
  const int at = blockIdx.y * SLICE + threadIdx.x;
  float largest, total;
  const float sum = merged<16>(own, splits, threadIdx.x, largest, total);
  if (at < head_dim) y[i64(blockIdx.x) * head_dim + at] = sum / total;
}
