// Attention over many queries in plain float32, with a running softmax, so that no tokens x tokens matrix exists.
// A block takes 64 queries of one head, 128 keys at a time. A thread holds 8 x 8 scores and 8 x 8 results, which makes
// 16 multiply-adds for each vector read from shared memory. Keys and values stream through two buffers in chunks.
#include "attention.cuh"

constexpr int QUERIES = 64, KEYS = 128, THREADS = 128;
constexpr int CHUNK = 32;  // elements of each key, or whole values, in a buffer

// Eight queries belong to the even lanes of a warp and eight to the odd ones. The padding keeps their banks apart.
template <int Width>
struct alignas(16) Shared {
  float4 buffers[2][KEYS * CHUNK / 4];
  float queries[QUERIES / 8][8 * Width + 4];
  float weights[QUERIES / 8][8 * KEYS + 16];
};

// Chunk `index` of 128 keys from `first`. Vectors are permuted so that eight neighbouring keys cover all banks.
INLINE void load_keys(float4* buffer, const Context& context, int first, int end, int index, int size) {
  const int vector = threadIdx.x % 8, at = index * CHUNK + 4 * vector, own = threadIdx.x / 8;
  const float* from = context.keys + i64(first + own) * context.key_stride + at;
  UNROLL for (int key = 0; key < KEYS; key += THREADS / 8, from += THREADS / 8 * context.key_stride) {
    const bool present = first + own + key < end && at < size;
    copy16(buffer + (own + key) * 8 + (vector ^ own % 8), present ? from : context.keys, present);
  }
}

template <int Slice>
INLINE void load_values(float4* buffer, const Context& context, int first, int end, int size) {
  constexpr int VECTORS = Slice / 4, STEP = THREADS / VECTORS;
  const int at = blockIdx.y * Slice + threadIdx.x % VECTORS * 4, own = first + threadIdx.x / VECTORS;
  const float* from = context.values + i64(own) * context.key_stride + at;
  UNROLL for (int key = 0; key < CHUNK; key += STEP, from += STEP * context.key_stride) {
    const bool present = own + key < end && at < size;
    copy16(buffer + key * VECTORS + threadIdx.x, present ? from : context.values, present);
  }
}

template <int Width>
INLINE void load_queries(Shared<Width>& shared, const Context& context, int first, const Attention& layer) {
  for (int i = threadIdx.x; i < QUERIES * Width / 4; i += THREADS) {
    const int query = i / (Width / 4), at = i % (Width / 4) * 4;
    const bool present = first + query < context.length && at < layer.head_dim;
    const float* from = context.queries + (present ? i64(first + query) * layer.input_width() + at : 0);
    copy16(&shared.queries[query / 8][query % 8 * Width + at], from, present);
  }
}

// A thread's keys are `column`, `column` + 16 and so on.
template <int Width>
INLINE void add_scores(float (&scores)[8][8], const float* queries, const float4* keys, int column) {
  _Pragma("unroll 2") for (int vector = 0; vector < CHUNK / 4; ++vector) {
    float4 q[8];
    UNROLL for (int i = 0; i < 8; ++i) q[i] = *(const float4*)(queries + i * Width + 4 * vector);
    UNROLL for (int j = 0; j < 8; ++j) {
      const float4 k = keys[(column + 16 * j) * 8 + (vector ^ column % 8)];
      UNROLL for (int n = 0; n < 32; ++n) scores[n % 8][j] =
          fmaf(part(q[n % 8], n / 8), part(k, n / 8), scores[n % 8][j]);
    }
  }
}

// A thread's results are vectors `column` and, in a slice of 128, `column` + 16.
template <int Slice>
INLINE void add_values(float (&sums)[8][Slice / 16], const float* weights, const float4* values, int column) {
  _Pragma("unroll 2") for (int key = 0; key < CHUNK; key += 4) {
    float4 p[8];
    UNROLL for (int i = 0; i < 8; ++i) p[i] = *(const float4*)(weights + i * KEYS + key);
    UNROLL for (int k = 0; k < 4; ++k) {
      UNROLL for (int j = 0; j < Slice / 64; ++j) {
        const float4 v = values[(key + k) * (Slice / 4) + column + 16 * j];
        UNROLL for (int n = 0; n < 32; ++n) {
          float& sum = sums[n / 4][4 * j + n % 4];
          sum = fmaf(part(p[n / 4], k), part(v, n % 4), sum);
        }
      }
    }
  }
}

// Over the 16 lanes that hold one query.
template <class Op>
INLINE float across_columns(float value, Op op) {
  UNROLL for (int step = 2; step < 32; step *= 2) value = op(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

// The grid is [tiles of the longest sequence x sequences x heads, slices of a head]. Late tiles, which see the most
// keys, come first.
template <int Width>
INLINE void attend(const float* qkv, float* y, const Attention& layer, const Batch& batch) {
  constexpr int SLICE = Width < 128 ? Width : 128;
  enter();
  Shared<Width>& shared = *(Shared<Width>*)dynamic_shared();
  const int head = blockIdx.x % layer.heads, size = layer.head_dim;
  const int first_query = (gridDim.x - 1 - blockIdx.x) / layer.heads / batch.count * QUERIES;
  const Context context(qkv, layer, batch, blockIdx.x / layer.heads % batch.count, head);
  if (first_query >= context.length) return;
  const int earliest = context.past + first_query,
            latest = context.past + min(first_query + QUERIES, context.length) - 1;
  const int begin = layer.first_seen(earliest), end = layer.end_seen(latest, context.key_count);
  const int octet = threadIdx.x / 32 * 2 + threadIdx.x % 2, column = threadIdx.x % 32 / 2;

  int turn = 0;
  // The buffer whose copies were started last. The other is then free for the next.
  const auto arrived = [&] {
    commit_copies();
    await_copies<0>();
    __syncthreads();
    turn ^= 1;
    return shared.buffers[turn ^ 1];
  };
  load_queries(shared, context, first_query, layer);
  load_keys(shared.buffers[0], context, begin, end, 0, size);
  float sums[8][SLICE / 16] = {}, largest[8], totals[8] = {};
  UNROLL for (int i = 0; i < 8; ++i) largest[i] = -infinity();
  ROLLED for (int first = begin; first < end; first += KEYS) {
    float scores[8][8] = {};
    ROLLED for (int index = 0; index * CHUNK < size; ++index) {
      const float4* keys = arrived();
      if ((index + 1) * CHUNK < size) {
        load_keys(shared.buffers[turn], context, first, end, index + 1, size);
      } else {
        load_values<SLICE>(shared.buffers[turn], context, first, end, size);
      }
      add_scores<Width>(scores, shared.queries[octet] + index * CHUNK, keys, column);
    }
    const bool all_seen = first >= layer.first_seen(latest) && first + KEYS <= layer.end_seen(earliest, end);
    UNROLL for (int n = 0; n < 64; ++n) scores[n / 8][n % 8] *= layer.scale;
    if (layer.relative_bias || !all_seen) {
      UNROLL for (int i = 0; i < 8; ++i) {
        const int position = earliest + 8 * octet + i, low = layer.first_seen(position),
                  high = layer.end_seen(position, end);
        UNROLL for (int j = 0; j < 8; ++j) {
          const int key = first + column + 16 * j;
          if (layer.relative_bias) scores[i][j] += layer.bias(head, key - position);
          if (key < low || key >= high) scores[i][j] = -infinity();
        }
      }
    }
    UNROLL for (int i = 0; i < 8; ++i) {
      float top = largest[i];
      UNROLL for (int j = 0; j < 8; ++j) top = larger(top, scores[i][j]);
      top = across_columns(top, Largest());
      const float shift = shift_for(top), decay = expf(largest[i] - shift);
      largest[i] = top, totals[i] *= decay;
      UNROLL for (int j = 0; j < SLICE / 16; ++j) sums[i][j] *= decay;
      UNROLL for (int j = 0; j < 8; ++j) {
        const float weight = expf(scores[i][j] - shift);
        totals[i] += weight, shared.weights[octet][i * KEYS + column + 16 * j] = weight;
      }
    }
    ROLLED for (int key = 0; key < KEYS && first + key < end; key += CHUNK) {
      const float4* values = arrived();
      if (first + key + CHUNK < end && key + CHUNK < KEYS) {
        load_values<SLICE>(shared.buffers[turn], context, first + key + CHUNK, end, size);
      } else if (first + KEYS < end) {
        load_keys(shared.buffers[turn], context, first + KEYS, end, 0, size);
      }
      add_values<SLICE>(sums, shared.weights[octet] + key, values, column);
    }
  }
  UNROLL for (int i = 0; i < 8; ++i) {
    const int query = first_query + 8 * octet + i;
    const float inverse = 1.f / across_columns(totals[i], Sum());
    UNROLL for (int j = 0; j < SLICE / 64; ++j) {
      const int at = blockIdx.y * SLICE + 4 * column + 64 * j;
      const float* own = sums[i] + 4 * j;
      if (query >= context.length || at >= size) continue;
      *(float4*)(y + (i64(context.start + query) * layer.heads + head) * size + at) =
          make_float4(own[0] * inverse, own[1] * inverse, own[2] * inverse, own[3] * inverse);
    }
  }
}

// For heads of up to `width` elements, a multiple of four.
#define ATTEND(width)                                                                                               \
  KERNEL void __launch_bounds__(THREADS) attend_##width(const float* qkv, float* y, Attention layer, Batch batch) { \
    attend<width>(qkv, y, layer, batch);                                                                            \
  }

ATTEND(64)
ATTEND(128)
ATTEND(256)
