#include "drivers/delta_net.h"

#include <algorithm>
#include <cmath>

#include "drivers/sequences.h"

namespace qk {
namespace {

constexpr int64_t kTaskValues = 8 << 10;

struct Sequence {
  const float *x, *gates;
  float *mixed, *y, *state;
  int64_t tokens;
};

// A token's queries, keys and values after the convolution and SiLU, with unit keys and scaled unit queries.
void mix_token(const FloatKernels& floats, const DeltaNet& layer, const Sequence& sequence, int64_t token) {
  const int64_t channels = layer.channels(), taps = layer.conv.shape[0], dim = layer.key_dim;
  const int64_t width = channels + layer.value_heads * layer.value_dim;
  float* out = sequence.mixed + token * channels;
  std::fill_n(out, channels, 0.0f);
  for (int64_t tap = 0; tap < taps; ++tap) {
    const int64_t source = token + tap - (taps - 1);
    const float* x = source < 0 ? sequence.state + (token + tap) * channels : sequence.x + source * width;
    const float* weights = layer.conv.floats() + tap * channels;
    for (int64_t at = 0; at < channels; ++at) out[at] += weights[at] * x[at];
  }
  floats.activate(out, out, channels, Activation::silu);
  for (int64_t head = 0; head < 2 * layer.key_heads; ++head, out += dim) {
    // An RMS norm with this epsilon gives sqrt(dim) times the unit vector.
    floats.norm({NormKind::rms, nullptr, nullptr, 1e-6 / double(dim)}, out, out, dim);
    const float gain = head < layer.key_heads ? 1 / float(dim) : 1 / std::sqrt(float(dim));
    for (int64_t at = 0; at < dim; ++at) out[at] *= gain;
  }
}

void keep_history(const DeltaNet& layer, const Sequence& sequence) {
  const int64_t channels = layer.channels(), kept = layer.conv.shape[0] - 1;
  const int64_t width = channels + layer.value_heads * layer.value_dim;
  for (int64_t row = 0; row < kept; ++row) {
    const int64_t source = sequence.tokens + row - kept;
    const float* x = source < 0 ? sequence.state + (sequence.tokens + row) * channels : sequence.x + source * width;
    std::copy_n(x, channels, sequence.state + row * channels);
  }
}

void run_head(const FloatKernels& floats, const DeltaNet& layer, const Sequence& sequence, int64_t head) {
  thread_local Scratch room, strip_room;
  const int64_t tokens = sequence.tokens, heads = layer.value_heads, dim = layer.value_dim, channels = layer.channels();
  float* decays = room.get<float>(checked_product({tokens, 2 + dim}));
  float *betas = decays + tokens, *out = betas + tokens;
  for (int64_t token = 0; token < tokens; ++token) {
    const float* gates = sequence.gates + token * 2 * heads + head;
    const float step = gates[heads] + layer.dt_bias.floats()[head];
    const float softplus = std::max(step, 0.0f) + std::log1p(std::exp(-std::abs(step)));
    decays[token] = std::exp(-layer.decay_rates.floats()[head] * softplus);
    betas[token] = 1 / (1 + std::exp(-gates[0]));
  }
  const int64_t key_width = layer.key_heads * layer.key_dim;
  const float* queries = sequence.mixed + head / (heads / layer.key_heads) * layer.key_dim;
  floats.delta_rule({queries, queries + key_width, sequence.mixed + 2 * key_width + head * dim, decays, betas,
                     sequence.state + layer.history_floats() + head * layer.key_dim * dim, out,
                     strip_room.get<float>(layer.key_dim * 4 * floats.lanes), tokens, channels, layer.key_dim, dim});
  for (int64_t token = 0; token < tokens; ++token, out += dim) {
    float* y = sequence.y + (token * heads + head) * dim;
    floats.norm(layer.norm.view(), out, out, dim);
    floats.activate(sequence.x + token * (channels + heads * dim) + channels + head * dim, y, dim, Activation::silu);
    floats.multiply(out, y, y, dim);
  }
}

}  // namespace

void DeltaNet::check() const {
  require(0 < key_dim && key_dim <= 1024 && 0 < value_dim && value_dim <= 1024, "A head has 1 to 1024 dimensions.");
  require(0 < key_heads && 0 < value_heads && value_heads <= INT32_MAX && value_heads % key_heads == 0, key_heads,
          " key heads do not divide ", value_heads, " value heads.");
  require(conv.expect_rows(channels()).shape[0] > 0, "A convolution needs a tap.");
  decay_rates.expect(Dtype::f32, {value_heads});
  dt_bias.expect(Dtype::f32, {value_heads});
  norm.check_width(value_dim);
}

Tensor delta_net(const Engine& engine, const Tensor& x, const Tensor& gates, const DeltaNet& layer,
                 const Tensor& offsets, const OptionalTensor& state) {
  layer.check();
  const int64_t heads = layer.value_heads, outputs = heads * layer.value_dim, channels = layer.channels();
  const int64_t tokens = x.expect_rows(channels + outputs).shape[0];
  const int64_t count = offsets.expect_rank(Dtype::i32, 1).shape[0] - 1;
  gates.expect(Dtype::f32, {tokens, 2 * heads});
  require(!state || state->expect(Dtype::f32, {count, layer.state_floats()}).writable, "The state is read-only.");
  const Tensor y = Tensor::empty({tokens, outputs});
  engine.submit([=, floats = engine.kernels().floats](Pool& pool) {
    const std::vector<int64_t> starts = read_offsets(offsets, tokens);
    const Tensor mixed = Tensor::empty({tokens, channels});
    const Tensor kept = state ? *state : Tensor::empty({1, layer.state_floats()});
    for (int64_t index = 0; index < count; ++index) {
      const int64_t first = starts[index];
      const Sequence sequence{x.floats() + first * (channels + outputs),
                              gates.floats() + first * 2 * heads,
                              mixed.floats() + first * channels,
                              y.floats() + first * outputs,
                              kept.floats() + (state ? index * layer.state_floats() : 0),
                              starts[index + 1] - first};
      if (!state) std::fill_n(sequence.state, layer.state_floats(), 0.0f);
      pool.run_ranges(sequence.tokens, kTaskValues / channels, [&](int64_t token, int64_t end) {
        for (; token < end; ++token) mix_token(*floats, layer, sequence, token);
      });
      keep_history(layer, sequence);
      pool.run(heads, [&](int64_t head) { run_head(*floats, layer, sequence, head); });
    }
  });
  return y;
}

}  // namespace qk
