#include "drivers/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace qk {
namespace {

constexpr int64_t kTaskValues = 16 << 10;

struct Choice {
  int64_t expert;
  float weight;
  int64_t row;  // among all the tokens' choices, sorted by expert
};

// One token's choices, in the experts' order. The first expert wins a tie, and a NaN loses to every number.
void route(const Experts& layer, const float* logits, Choice* choices) {
  const int64_t count = int64_t(layer.downs.size());
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + layer.top_k, order.end(), [=](int64_t a, int64_t b) {
    if (std::isnan(logits[a]) != std::isnan(logits[b])) return std::isnan(logits[b]);
    return logits[a] > logits[b] || (!(logits[b] > logits[a]) && a < b);
  });
  const bool has_nan = std::any_of(logits, logits + count, [](float logit) { return std::isnan(logit); });
  const double peak = has_nan ? NAN : logits[order[0]];
  std::sort(order.begin(), order.begin() + layer.top_k);
  double total = 0;
  for (int64_t at = 0; at < (layer.normalize ? layer.top_k : count); ++at) total += std::exp(logits[order[at]] - peak);
  for (int64_t at = 0; at < layer.top_k; ++at) {
    choices[at] = {order[at], float(std::exp(logits[order[at]] - peak) / total * layer.scales[order[at]]), 0};
  }
}

void run(Pool& pool, const Experts& layer, const Tensor& x, const Tensor& logits, const Tensor& y) {
  const int64_t tokens = x.shape[0], count = logits.shape[1], rows = checked_product({tokens, layer.top_k});
  std::vector<Choice> choices(rows);
  pool.run_ranges(tokens, kTaskValues / (8 * count), [&](int64_t token, int64_t end) {
    for (; token < end; ++token) route(layer, logits.floats() + token * count, &choices[token * layer.top_k]);
  });
  std::vector<int64_t> offsets(count + 1), sources(rows), in_order(rows);
  for (Choice& choice : choices) choice.row = offsets[choice.expert + 1]++;
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  for (int64_t at = 0; at < rows; ++at) sources[choices[at].row += offsets[choices[at].expert]] = at / layer.top_k;
  std::iota(in_order.begin(), in_order.end(), 0);

  const int64_t width = y.shape[1];
  const Tensor hidden = Tensor::empty({rows, layer.downs[0].matrix->inputs()}), outputs = Tensor::empty({rows, width});
  multiply_grouped(pool, layer.gate_ups, offsets, x.floats(), sources, layer.activation, hidden.floats());
  multiply_grouped(pool, layer.downs, offsets, hidden.floats(), in_order, Activation::none, outputs.floats());
  pool.run_ranges(tokens, kTaskValues / width, [&](int64_t token, int64_t end) {
    std::fill(y.floats() + token * width, y.floats() + end * width, 0.0f);
    for (int64_t term = token * layer.top_k; term < end * layer.top_k; ++term) {
      const float weight = choices[term].weight, *from = outputs.floats() + choices[term].row * width;
      float* __restrict sum = y.floats() + term / layer.top_k * width;
      for (int64_t at = 0, size = width; at < size; ++at) sum[at] += weight * from[at];
    }
  });
}

}  // namespace

Experts::Experts(std::vector<SharedMatrix> gate_ups, std::vector<SharedMatrix> downs, Activation activation,
                 int64_t top_k, bool normalize, std::vector<double> scales)
    : gate_ups(gate_ups), downs(downs), activation(activation), top_k(top_k), normalize(normalize), scales(scales) {
  require(check_alike(gate_ups).outputs() == check_alike(downs).inputs(),
          "An expert's two layers do not fit together.");
  require(gate_ups.size() == downs.size() && scales.size() == downs.size(),
          "Each expert needs two layers and a scale.");
  require(0 < top_k && top_k <= int64_t(downs.size()), "A token cannot go to ", top_k, " of these experts.");
}

Tensor experts(const Engine& engine, const Tensor& x, const Tensor& logits, const Experts& layer) {
  const int64_t tokens = x.expect_rows(layer.gate_ups[0].matrix->inputs()).shape[0];
  logits.expect(Dtype::f32, {tokens, int64_t(layer.downs.size())});
  const Tensor y = Tensor::empty({tokens, layer.downs[0].matrix->outputs()});
  if (tokens) engine.submit([=](Pool& pool) { run(pool, layer, x, logits, y); });
  return y;
}

}  // namespace qk
