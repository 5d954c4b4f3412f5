// Prefill attention with an online softmax, as in FlashAttention. A thread block takes 64 queries of one head, 16 to a
// warp, and 32 keys at a time. V loads while scores are computed, and the next K while V is summed. To keep float32's
// accuracy on tensor cores, each operand is split in two and multiplied as 3xTF32. Tensor cores truncate their sums, so
// no sum runs over more than one tile of keys.
#include "attention.cuh"

constexpr int QUERIES = 64, KEYS = 32, THREADS = 128;
constexpr int OCTETS = KEYS / 8;

// The padding puts the vectors that eight neighbouring lanes read on different banks.
template <int Width, int Slice>
struct alignas(16) Shared {
  float queries[QUERIES][Width + 16], keys[KEYS][Width + 16], values[KEYS][Slice + 4];
};

// `Width` elements of each of `Rows` rows. Those past `rows` or `size` are zero.
template <int Width, int Rows, int Pitch>
INLINE void load_rows(float (&to)[Rows][Pitch], const float* from, int stride, int rows, int size) {
  constexpr int VECTORS = Width / 4, STEP = THREADS / VECTORS;
  const int at = threadIdx.x % VECTORS * 4, own = threadIdx.x / VECTORS;
  const float* source = from + i64(own) * stride + at;
  UNROLL for (int row = 0; row < Rows; row += STEP, source += STEP * stride) {
    const bool present = own + row < rows && at < size;
    copy16(&to[own + row][at], present ? source : from, present);
  }
  commit_copies();
}

template <int Count>
struct Split {
  float high[Count], low[Count];

  INLINE void set(int i, float x) {
    high[i] = __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000u);
    low[i] = x - high[i];
  }
};

INLINE Split<2> split(float a, float b) {
  Split<2> parts;
  parts.set(0, a), parts.set(1, b);
  return parts;
}

INLINE Split<4> split(float a, float b, float c, float d) {
  Split<4> parts;
  parts.set(0, a), parts.set(1, b), parts.set(2, c), parts.set(3, d);
  return parts;
}

// scores[j] is keys 8j + 2 * (lane % 4) and the next, for query lane / 4 and then for the one 8 further.
// A sum may run in any order, so each lane supplies four neighbouring elements to two MMAs.
template <int Width, int Slice>
INLINE void find_scores(float (&scores)[OCTETS][4], const Shared<Width, Slice>& shared, int query) {
  float rest[OCTETS][4] = {};
  _Pragma("unroll 8") for (int base = 0; base < Width; base += 16) {
    const int at = base + threadIdx.x % 4 * 4;
    const float4 top = *(const float4*)&shared.queries[query][at];
    const float4 bottom = *(const float4*)&shared.queries[query + 8][at];
    float4 keys[OCTETS];
    UNROLL for (int j = 0; j < OCTETS; ++j) keys[j] = *(const float4*)&shared.keys[8 * j + query % 8][at];
    UNROLL for (int k = 0; k < 4; k += 2) {
      const Split<4> a = split(part(top, k), part(bottom, k), part(top, k + 1), part(bottom, k + 1));
      UNROLL for (int j = 0; j < OCTETS; ++j) {
        const Split<2> b = split(part(keys[j], k), part(keys[j], k + 1));
        multiply_floats(rest[j], a.low, b.high);
        multiply_floats(scores[j], a.high, b.high);
        multiply_floats(rest[j], a.high, b.low);
      }
    }
  }
  UNROLL for (int n = 0; n < 4 * OCTETS; ++n) scores[n / 4][n % 4] += rest[n / 4][n % 4];
}

// sums[m][e][n] is element 32m + 8 * (lane % 4) + 4 * (n % 2) + e, of the query that scores[j][n] belongs to.
template <int Width, int Slice>
INLINE void add_values(float (&sums)[Slice / 32][4][4], const float (&weights)[OCTETS][4], const float (&decay)[2],
                       const Shared<Width, Slice>& shared) {
  Split<4> a[OCTETS];
  UNROLL for (int j = 0; j < OCTETS; ++j) a[j] = split(weights[j][0], weights[j][2], weights[j][1], weights[j][3]);
  UNROLL for (int m = 0; m < Slice / 32; ++m) {
    float fresh[4][4] = {};
    UNROLL for (int j = 0; j < OCTETS; ++j) {
      const int key = 8 * j + threadIdx.x % 4 * 2, at = 32 * m + threadIdx.x % 32 / 4 * 4;
      const float4 even = *(const float4*)&shared.values[key][at], odd = *(const float4*)&shared.values[key + 1][at];
      Split<2> b[4];
      UNROLL for (int e = 0; e < 4; ++e) b[e] = split(part(even, e), part(odd, e));
      UNROLL for (int e = 0; e < 4; ++e) multiply_floats(fresh[e], a[j].low, b[e].high);
      UNROLL for (int e = 0; e < 4; ++e) multiply_floats(fresh[e], a[j].high, b[e].low);
      UNROLL for (int e = 0; e < 4; ++e) multiply_floats(fresh[e], a[j].high, b[e].high);
    }
    UNROLL for (int n = 0; n < 16; ++n) {
      float& sum = sums[m][n / 4][n % 4];
      sum = fmaf(sum, decay[n % 4 / 2], fresh[n / 4][n % 4]);
    }
  }
}

// The online softmax of a lane's two queries. Four lanes share each, and add their totals up at the end.
struct Softmax {
  float largest[2] = {-infinity(), -infinity()}, totals[2] = {}, decay[2] = {};

  // Turns scores into weights. What was summed so far must then be multiplied by `decay`.
  INLINE void weigh(float (&scores)[OCTETS][4]) {
    UNROLL for (int i = 0; i < 2; ++i) {
      float top = largest[i];
      UNROLL for (int n = 0; n < 2 * OCTETS; ++n) top = larger(top, scores[n / 2][2 * i + n % 2]);
      top = across_lanes(top, Largest(), 4);
      const float shift = shift_for(top);
      decay[i] = expf(largest[i] - shift);
      largest[i] = top, totals[i] *= decay[i];
      UNROLL for (int n = 0; n < 2 * OCTETS; ++n) {
        float& score = scores[n / 2][2 * i + n % 2];
        score = expf(score - shift), totals[i] += score;
      }
    }
  }
};

INLINE void bias_and_hide(float (&scores)[OCTETS][4], const Attention& layer, int head, int position, int first,
                          int end) {
  UNROLL for (int n = 0; n < 4 * OCTETS; ++n) {
    const int own = position + n % 4 / 2 * 8, key = first + n / 4 * 8 + threadIdx.x % 4 * 2 + n % 2;
    float& score = scores[n / 4][n % 4];
    if (layer.relative_bias) score += layer.bias(head, key - own);
    if (key < layer.first_seen(own) || key >= layer.end_seen(own, end)) score = -infinity();
  }
}

// The grid is [tiles of the longest sequence x sequences x heads, slices of a head]. Late tiles, which see the most
// keys, come first.
template <int Width, int Slice>
INLINE void attend(const float* qkv, float* y, const Attention& layer, const Batch& batch) {
  enter();
  Shared<Width, Slice>& shared = *(Shared<Width, Slice>*)dynamic_shared();
  const int head = blockIdx.x % layer.heads, size = layer.head_dim, slice = blockIdx.y * Slice;
  const int first_query = (gridDim.x - 1 - blockIdx.x) / layer.heads / batch.count * QUERIES;
  const Context context(qkv, layer, batch, blockIdx.x / layer.heads % batch.count, head);
  const int queries = min(context.length - first_query, QUERIES), stride = context.key_stride;
  if (queries <= 0) return;
  const int origin = context.past + first_query, warp_query = threadIdx.x / 32 * 16;
  const int begin = layer.first_seen(origin), end = layer.end_seen(origin + queries - 1, context.key_count);
  const int query = warp_query + threadIdx.x % 32 / 4, earliest = origin + warp_query, latest = earliest + 15;
  const int needed = warp_query < queries ? layer.end_seen(latest, end) : 0;

  const float* own_queries = context.queries + i64(first_query) * layer.input_width();
  load_rows<Width>(shared.queries, own_queries, layer.input_width(), queries, size);
  if (begin < end) load_rows<Width>(shared.keys, context.keys + i64(begin) * stride, stride, end - begin, size);
  float sums[Slice / 32][4][4] = {};
  Softmax softmax;
  ROLLED for (int first = begin; first < end; first += KEYS) {
    await_copies<0>();
    __syncthreads();
    load_rows<Slice>(shared.values, context.values + i64(first) * stride + slice, stride, end - first, size - slice);
    float scores[OCTETS][4] = {};
    if (first < needed) {
      find_scores(scores, shared, query);
      UNROLL for (int n = 0; n < 4 * OCTETS; ++n) scores[n / 4][n % 4] = layer.score(scores[n / 4][n % 4]);
      const bool all_seen = first >= layer.first_seen(latest) && first + KEYS <= layer.end_seen(earliest, end);
      if (layer.relative_bias || !all_seen) bias_and_hide(scores, layer, head, origin + query, first, end);
      softmax.weigh(scores);
    }
    await_copies<0>();
    __syncthreads();
    const int next = first + KEYS;
    if (next < end) load_rows<Width>(shared.keys, context.keys + i64(next) * stride, stride, end - next, size);
    if (first < needed) add_values(sums, scores, softmax.decay, shared);
  }
  UNROLL for (int i = 0; i < 2; ++i) {
    const float inverse =
        1.f / (across_lanes(softmax.totals[i], Sum(), 4) + layer.sink_weight(head, softmax.largest[i]));
    float* to = y + (i64(context.start + first_query + query + 8 * i) * layer.heads + head) * size;
    UNROLL for (int n = 0; n < Slice / 16; ++n) {
      const int m = n / 2, side = 2 * i + n % 2, at = slice + 32 * m + threadIdx.x % 4 * 8 + n % 2 * 4;
      if (query + 8 * i >= queries || at >= size) continue;
      *(float4*)(to + at) = make_float4(sums[m][0][side] * inverse, sums[m][1][side] * inverse,
                                        sums[m][2][side] * inverse, sums[m][3][side] * inverse);
    }
  }
}

// For heads of up to `width` elements, a multiple of four.
#define ATTEND(width)                                                                                                  \
  KERNEL void __launch_bounds__(THREADS, 2) attend_##width(const float* qkv, float* y, Attention layer, Batch batch) { \
    attend<width, (width < 128 ? width : 128)>(qkv, y, layer, batch);                                                  \
  }

ATTEND(32)
ATTEND(64)
ATTEND(128)
ATTEND(256)
