// Reductions over rows of logits, a thread block to a row, so that only a few numbers for each leave the device.
#include "common.cuh"

// The first index of a row's largest value. As in NumPy, a NaN beats every number.
INLINE int top_of(const float* row, int width) {
  u64 best = 0;
  for (int base = threadIdx.x * 8; base < width; base += blockDim.x * 8) {
    float v[8];
    load8(v, row + base, width - base);
    UNROLL for (int i = 0; i < 8; ++i) {
      const unsigned bits = v[i] == 0.f ? 0 : __float_as_int(v[i]);
      const unsigned rank = v[i] != v[i] ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
      if (base + i < width) best = Largest()(best, u64(rank) << 32 | ~unsigned(base + i));
    }
  }
  return ~unsigned(across_block(best, Largest()));
}

KERNEL void __launch_bounds__(1024) argmax(const float* x, int* y, int width) {
  enter();
  const int top = top_of(x + i64(blockIdx.x) * width, width);
  if (threadIdx.x == 0) y[blockIdx.x] = top;
}

// `results` is [5, rows], in the order of LogitComparison. All of it is float64, since a KL of 1e-6 is the difference
// of terms near 10.
KERNEL void __launch_bounds__(1024)
    compare_logits(const float* expected, const float* actual, const int* targets, double* results, int width) {
  enter();
  expected += i64(blockIdx.x) * width, actual += i64(blockIdx.x) * width;
  const int expected_top = top_of(expected, width), actual_top = top_of(actual, width);
  const auto shifted = [](const float* row, int at, int top) {
    return double(is_finite(row[at]) ? row[at] : not_a_number()) - row[top];
  };
  double p_total = 0, q_total = 0, gap = 0;
  for (int at = threadIdx.x; at < width; at += blockDim.x) {
    const double log_p = shifted(expected, at, expected_top), log_q = shifted(actual, at, actual_top), p = exp(log_p);
    p_total += p, q_total += exp(log_q), gap += p * (log_p - log_q);
  }
  p_total = across_block(p_total, Sum()), q_total = across_block(q_total, Sum()), gap = across_block(gap, Sum());
  if (threadIdx.x) return;
  const double kl = gap / p_total + log(q_total / p_total);
  const int target = targets[blockIdx.x];
  const double row[5] = {kl < 0 ? 0 : kl, log(p_total) - shifted(expected, target, expected_top),
                         log(q_total) - shifted(actual, target, actual_top), double(expected_top), double(actual_top)};
  UNROLL for (int i = 0; i < 5; ++i) results[i64(i) * gridDim.x + blockIdx.x] = row[i];
}
