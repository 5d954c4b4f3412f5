// What follows a tile's sums: bias, residual, activation, gate, and quantization for the next layer.
#pragma once

#include <math.h>

#include "isa/generic/math.h"

namespace qk {
namespace {

// Called with constants for a whole panel, so that its loops hold no test.
template <Activation kKind>
QK_INLINE void finish_rows(const Epilogue& given, int columns, bool adding) {
  const Floats bias[2] = {load(given.bias), load(given.bias + kLanes)};
  const float *sums = given.sums, *residual = given.residual;
  float* out = given.out;
  for (int64_t rows = given.rows, stride = given.stride, at = 0; rows > 0; --rows, sums += kPanelWidth, at += stride) {
    QK_UNROLL
    for (int column = 0; column < kPanelWidth; column += kLanes) {
      if (column >= columns) break;
      Floats y = load(sums + column) + bias[column / kLanes];
      if (adding) y = y + load_some(residual + at + column, columns - column);
      store_some(out + at + column, activated<kKind>(y), columns - column);
    }
  }
}

template <Activation kKind>
QK_INLINE void finish_gated(const Epilogue& given, int columns) {
  const Floats gate_bias = load(given.bias), bias = load(given.bias + kLanes);
  const float* sums = given.sums;
  float* out = given.out;
  for (int64_t rows = given.rows, stride = given.stride, at = 0; rows > 0; --rows, sums += kPanelWidth, at += stride) {
    store_some(out + at, activated<kKind>(load(sums) + gate_bias) * (load(sums + kLanes) + bias), columns);
  }
}

template <Activation kKind>
QK_NOINLINE void finish_tile(const Epilogue& given) {
  if (given.gated)
    return given.columns == kLanes ? finish_gated<kKind>(given, kLanes) : finish_gated<kKind>(given, given.columns);
  if (given.columns < kPanelWidth) return finish_rows<kKind>(given, given.columns, given.residual);
  given.residual ? finish_rows<kKind>(given, kPanelWidth, true) : finish_rows<kKind>(given, kPanelWidth, false);
}

void finish(const Epilogue& given) {
  with_activation(given.activation, [&]<Activation kKind>() { finish_tile<kKind>(given); });
  if (!given.extremes) return;
  Extremes extremes(given.extremes);
  for (int row = 0; row < given.rows; ++row) {
    const float* out = given.out + row * given.stride;
    for_vectors(given.columns, [&](int64_t at, int64_t n) { extremes.include(load_some(out + at, n)); });
  }
}

enum class Residual { none, floats, codes };

// The operations are those of `finish` and then of `quantize_span`, so the codes are too.
template <Residual kResidual, bool kQuantizing>
QK_NOINLINE bool finish_rows_with_codes(const Epilogue& given) {
  const StaticScale from = kResidual == Residual::codes ? *given.codes.residual_scale : StaticScale{};
  const StaticScale to = kQuantizing ? *given.codes.out_scale : StaticScale{};
  const bool relu = given.activation == Activation::relu;
  const Floats bias[2] = {load(given.bias), load(given.bias + kLanes)};
  const Floats floor = splat(relu ? 0.0f : kQuantizing ? to.least : -HUGE_VALF);
  const float *sums = given.sums, *residual = given.residual;
  const int8_t* residual_codes = given.codes.residual;
  float* out = given.out;
  int8_t* out_codes = given.codes.out;
  Floats zeros[2] = {splat(0.0f), splat(0.0f)};  // zero times a value that is not finite is NaN
  for (int64_t rows = given.rows, stride = given.stride, first = 0; rows > 0;
       --rows, first += stride, sums += kPanelWidth) {
    QK_UNROLL
    for (int vector = 0; vector < 2; ++vector) {
      const int64_t at = first + vector * kLanes;
      Floats y = load(sums + vector * kLanes) + bias[vector];
      if constexpr (kResidual == Residual::floats) y = y + load(residual + at);
      if constexpr (kResidual == Residual::codes) {
        y = y + to_floats(load(residual_codes + at) - splat(from.zero_point)) * splat(from.scale);
      }
      if constexpr (kQuantizing) {
        zeros[vector] = fma(y, splat(0.0f), zeros[vector]);
        const Floats steps = min(max(y * splat(to.inverse), floor), splat(to.most));
        store(out_codes + at, to_ints(steps) + splat(to.zero_point));
      } else {
        store(out + at, max(floor, y));
      }
    }
  }
  return sum_of(zeros[0] + zeros[1]) == 0;
}

bool finish_codes(const Epilogue& given) {
  using enum Residual;
  if (!given.codes.out) return finish_rows_with_codes<codes, false>(given);
  if (given.codes.residual) return finish_rows_with_codes<codes, true>(given);
  return given.residual ? finish_rows_with_codes<floats, true>(given) : finish_rows_with_codes<none, true>(given);
}

}  // namespace
}  // namespace qk
