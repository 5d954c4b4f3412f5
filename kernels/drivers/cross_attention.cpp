#include "drivers/cross_attention.h"

#include <algorithm>
#include <cmath>

#include "drivers/sequences.h"
#include "isa/attention_table.h"

namespace qk {
namespace {

// A task takes so many keys, for all heads, so that it reads memory in order. The tasks' softmaxes are then merged.
constexpr int64_t kTaskKeys = 128;

struct Part {
  int64_t sequence, first, keys;
};

// `sums` are those of consecutive parts, each [heads][head_dim + 2], as `QueryOverRows` leaves them.
void merge(const float* sums, int64_t parts, int64_t heads, int64_t head_dim, float* out) {
  const int64_t stride = heads * (head_dim + 2);
  for (int64_t head = 0; head < heads; ++head, sums += head_dim + 2, out += head_dim) {
    float peak = -INFINITY, total = 0;
    for (int64_t part = 0; part < parts; ++part) peak = std::max(peak, sums[part * stride + head_dim]);
    std::fill_n(out, head_dim, 0.0f);
    for (const float* own = sums; own != sums + parts * stride; own += stride) {
      const float factor = std::exp(own[head_dim] - peak);
      total += factor * own[head_dim + 1];
      for (int64_t at = 0; at < head_dim; ++at) out[at] += factor * own[at];
    }
    for (int64_t at = 0; at < head_dim; ++at) out[at] /= total;
  }
}

}  // namespace

Tensor cross_attention(const Engine& engine, const Tensor& queries, const Tensor& keys, const Tensor& values,
                       const Tensor& key_offsets, float scale) {
  const Shape& shape = queries.expect_rank(Dtype::f32, 3).shape;
  const int64_t count = shape[0], heads = shape[1], head_dim = shape[2], width = checked_product({heads, head_dim});
  const int64_t tokens = keys.expect_rank(Dtype::f32, 3).shape[0];
  values.expect(Dtype::f32, keys.expect(Dtype::f32, {tokens, heads, head_dim}).shape);
  key_offsets.expect(Dtype::i32, {count + 1});
  const Tensor y = Tensor::empty(shape);
  engine.submit([=, kernel = engine.kernels().floats->attention->over_rows](Pool& pool) {
    const std::vector<int64_t> offsets = read_offsets(key_offsets, tokens);
    std::vector<Part> parts;
    for (int64_t sequence = 0; sequence < count; ++sequence) {
      for (int64_t first = offsets[sequence]; first < offsets[sequence + 1]; first += kTaskKeys) {
        parts.push_back({sequence, first, std::min(kTaskKeys, offsets[sequence + 1] - first)});
      }
    }
    const Tensor sums = Tensor::empty({int64_t(parts.size()) + 1, heads * (head_dim + 2)});
    pool.run(int64_t(parts.size()), [&](int64_t index) {
      thread_local Scratch scratch;
      const Part& part = parts[index];
      kernel({queries.floats() + part.sequence * width, keys.floats() + part.first * width,
              values.floats() + part.first * width, part.keys, heads, head_dim, scale,
              scratch.get<float>(heads * kTaskKeys), sums.floats() + index * sums.shape[1]});
    });
    for (int64_t sequence = 0, first = 0; sequence < count; ++sequence) {
      const int64_t own = ceil_div(offsets[sequence + 1] - offsets[sequence], kTaskKeys);
      merge(sums.floats() + first * sums.shape[1], own, heads, head_dim, y.floats() + sequence * width);
      first += own;
    }
  });
  return y;
}

}  // namespace qk
