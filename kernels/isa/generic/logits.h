// The comparison of logits.
#pragma once

#include <math.h>

#include "isa/generic/math.h"

namespace qk {
namespace {

int64_t argmax(const float* x, int64_t count) {
  // Stretches are searched only where they beat all before them, or hold an infinity or a NaN.
  constexpr int64_t kStretch = 32 * kLanes;
  int64_t best = 0;
  for (int64_t start = 0; start < count; start += kStretch) {
    const int64_t size = smaller(kStretch, count - start);
    Floats peak = splat(-FLT_MAX);
    Ints bits = splat(0);
    for_vectors(size, [&](int64_t at, int64_t n) {
      const Floats values = load_some(x + start + at, n, -FLT_MAX);
      peak = max(values, peak);
      bits = max(bits, as_ints(abs(values)));
    });
    const bool finite = sum_of(as_floats(bits) * splat(0.0f)) == 0;
    if (finite && max_of(peak) <= x[best]) continue;
    for (int64_t at = start; at < start + size; ++at) {
      if (x[at] != x[at]) return at;
      if (x[at] > x[best]) best = at;
    }
  }
  return best;
}

// The sum of term(index, how many), moved into a double often enough that small terms are not lost to large ones.
template <class Term>
QK_INLINE double long_sum(int64_t count, Term term) {
  constexpr int64_t kStretch = 16 * kLanes;
  double total = 0;
  for (int64_t start = 0; start < count; start += kStretch) {
    Floats part = splat(0.0f);
    for_vectors(smaller(kStretch, count - start), [&](int64_t at, int64_t n) { part = part + term(start + at, n); });
    total += sum_of(part);
  }
  return total;
}

// Stores exp(logit - peak), padded with zeros to a whole vector, and gives the sum: NaN unless all logits are finite.
double exponentials(const float* logits, int64_t count, float peak, float* out) {
  return long_sum(count, [=](int64_t at, int64_t n) {
    const Floats values = load_some(logits + at, n, -FLT_MAX), weights = bounded_exp(values - splat(peak));
    store(out + at, weights);
    return fma(values, splat(0.0f), weights);
  });
}

// With d = log q - log p, KL is the sum of p * (e^d - 1 - d). No term is negative, so nothing cancels, and an error in
// either normalization enters only squared.
Divergence divergence(const float* expected, const float* actual, int64_t count, float expected_peak, float actual_peak,
                      float* scratch) {
  float *ps = scratch, *qs = scratch + count + kLanes;
  const double p_total = exponentials(expected, count, expected_peak, ps);
  const double q_total = exponentials(actual, count, actual_peak, qs);
  const Floats p_gain = splat(float(1 / p_total)), q_gain = splat(float(1 / q_total));
  const Floats shift = splat(float(log(p_total / q_total)));
  const double kl = long_sum(count, [&](int64_t at, int64_t n) {
    const Floats p = load(ps + at) * p_gain, q = load(qs + at) * q_gain;
    const Floats d = (load_some(actual + at, n, actual_peak) - splat(actual_peak)) -
                     (load_some(expected + at, n, expected_peak) - splat(expected_peak)) + shift;
    const Floats near = p * d * d * polynomial(d, 1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120);
    return if_less(abs(d), splat(0.25f), near, q - p - p * d);
  });
  return {kl, log(p_total), log(q_total)};
}

}  // namespace
}  // namespace qk
