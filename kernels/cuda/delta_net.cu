// The gated delta net. quantkit/backends/cuda/delta_net.py mirrors the struct.
#include "common.cuh"

struct DeltaNet {
  const float *conv, *decay_rates, *dt_bias, *norm_weight;
  int key_heads, value_heads, key_dim, value_dim, taps;
  float eps;

  INLINE int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  INLINE int input_width() const { return channels() + value_heads * value_dim; }
  INLINE i64 history_floats() const { return i64(taps - 1) * channels(); }
  INLINE i64 state_floats() const { return history_floats() + i64(value_heads) * key_dim * value_dim; }
};

INLINE float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }

// A thread runs the convolution and SiLU along one channel of one sequence, and then keeps its last inputs.
KERNEL void convolve(const float* x, float* mixed, float* states, const int* offsets, i64 count, DeltaNet layer) {
  enter();
  const int channels = layer.channels(), channel = thread_index() % channels, kept = layer.taps - 1;
  const i64 sequence = thread_index() / channels;
  if (sequence >= count) return;
  const i64 start = offsets[sequence], tokens = offsets[sequence + 1] - start;
  float* history = states + sequence * layer.state_floats() + channel;
  const auto input = [&](i64 token) {
    return token < 0 ? history[(token + kept) * channels] : x[(start + token) * layer.input_width() + channel];
  };
  for (i64 token = 0; token < tokens; ++token) {
    float sum = 0.f;
    for (int tap = 0; tap <= kept; ++tap) sum += layer.conv[i64(tap) * channels + channel] * input(token + tap - kept);
    mixed[(start + token) * channels + channel] = sum * sigmoid(sum);
  }
  for (int row = 0; row < kept; ++row) history[i64(row) * channels] = input(tokens + row - kept);
}

// A thread block runs one value head of one sequence, with a thread for each column of its state.
KERNEL void recur(const float* x, const float* gates, const float* mixed, float* y, float* states, const int* offsets,
                  DeltaNet layer) {
  enter();
  const int heads = layer.value_heads, rows = layer.key_dim, width = layer.value_dim, channels = layer.channels();
  const int sequence = blockIdx.x / heads, head = blockIdx.x % heads, column = threadIdx.x;
  const int key_width = layer.key_heads * rows, own = head * width + column;
  float* state = states + sequence * layer.state_floats() + layer.history_floats() + i64(head) * rows * width + column;
  for (i64 token = offsets[sequence]; token < offsets[sequence + 1]; ++token) {
    const float *query = mixed + token * channels + head / (heads / layer.key_heads) * rows, *key = query + key_width;
    float out = 0.f;
    if (column < width) {
      const float step = gates[token * 2 * heads + heads + head] + layer.dt_bias[head];
      const float decay = expf(-layer.decay_rates[head] * (fmaxf(step, 0.f) + log1pf(expf(-fabsf(step)))));
      float query_squares = 1e-6f, key_squares = 1e-6f, recalled = 0.f;
      for (int row = 0; row < rows; ++row) {
        query_squares += query[row] * query[row], key_squares += key[row] * key[row];
        recalled += key[row] * state[row * width];
      }
      const float unit = rsqrtf(key_squares), value = mixed[token * channels + 2 * key_width + own];
      const float delta = (value - decay * unit * recalled) * sigmoid(gates[token * 2 * heads + head]) * unit;
      for (int row = 0; row < rows; ++row) {
        const float updated = state[row * width] = decay * state[row * width] + key[row] * delta;
        out += query[row] * updated;
      }
      out *= rsqrtf(query_squares * rows);
    }
    const float inverse = rsqrtf(across_block(out * out, Sum()) / width + layer.eps);
    if (column < width) {
      const float z = x[token * layer.input_width() + channels + own];
      y[token * heads * width + own] = out * inverse * layer.norm_weight[column] * z * sigmoid(z);
    }
  }
}
