// The epilogue of every matmul: bias, residual, activation, gating and the store.
#pragma once
#include "common.cuh"

// One more than the index in specs.ACTIVATION_FUNCTIONS.
enum Activation { NONE, RELU, GELU, GELU_TANH, SILU, TANH, SIGMOID, QUICK_GELU };

struct Output {
  float* values;  // [rows, columns], or half as wide where gated
  const float *bias, *residual;
  int rows, columns, activation, gated;
};

template <int Side, int Rows, int Pairs, class Function>
INLINE void apply(float (&v)[Rows][Pairs][2], Function function) {
  UNROLL for (int i = 0; i < Rows; ++i) {
    UNROLL for (int j = 0; j < Pairs; ++j) v[i][j][Side] = function(v[i][j][Side]);
  }
}

// The choice is made outside the unrolled loops, so that each is straight code.
template <int Side, int Rows, int Pairs>
INLINE void activate_side(float (&v)[Rows][Pairs][2], int activation) {
  if (activation == RELU) {
    apply<Side>(v, [](float x) { return larger(x, 0.f); });
  } else if (activation == GELU) {
    apply<Side>(v, [](float x) { return 0.5f * x * (1.f + erff(x * 0.70710678f)); });
  } else if (activation == TANH) {
    apply<Side>(v, [](float x) { return tanhf(x); });
  } else if (activation != NONE) {
    // The others are x or 1, times the sigmoid of a cubic: (1 + tanh(u)) / 2 is sigmoid(2u).
    const float linear = activation == GELU_TANH ? 1.59576912f : activation == QUICK_GELU ? 1.702f : 1.f;
    const float cubic = activation == GELU_TANH ? 0.0713548163f : 0.f;
    apply<Side>(v, [=](float x) {
      const float argument = x * fmaf(cubic, fminf(x * x, 1e30f), linear);
      return __fdividef(activation == SIGMOID ? 1.f : x, 1.f + expf(-argument));
    });
  }
}

// A thread's share of the result: v[i][j] is two neighbours in row `row + i * RowStep`, from column
// `column + j * ColumnStep`. Columns from `end` on are not its to write.
// All loads come before the first store, which could alias them and would make each wait its turn.
template <int RowStep, int ColumnStep, int Rows, int Pairs>
INLINE void finish(float (&v)[Rows][Pairs][2], const Output& out, int row, int column, int end) {
  const int room = end - column;
  if (out.bias) {
    UNROLL for (int n = 0; n < 2 * Pairs; ++n) {
      const int at = n / 2 * ColumnStep + n % 2;
      const float bias = at < room ? (out.bias + column)[at] : 0.f;
      UNROLL for (int i = 0; i < Rows; ++i) v[i][n / 2][n % 2] = __fadd_rn(v[i][n / 2][n % 2], bias);
    }
  }
  if (out.residual) {
    UNROLL for (int i = 0; i < Rows; ++i) {
      const float* from = out.residual + i64(min(row + i * RowStep, out.rows - 1)) * out.columns + column;
      UNROLL for (int n = 0; n < 2 * Pairs; ++n) {
        const int at = n / 2 * ColumnStep + n % 2;
        v[i][n / 2][n % 2] = __fadd_rn(v[i][n / 2][n % 2], at < room ? from[at] : 0.f);
      }
    }
  }
  activate_side<0>(v, out.activation);
  if (!out.gated) activate_side<1>(v, out.activation);
  UNROLL for (int i = 0; i < Rows; ++i) {
    if (row + i * RowStep >= out.rows) continue;
    const i64 first = i64(row + i * RowStep) * out.columns + column;
    if (out.gated) {
      UNROLL for (int j = 0; j < Pairs; ++j) {
        if (j * ColumnStep < room) (out.values + first / 2)[j * ColumnStep / 2] = v[i][j][0] * v[i][j][1];
      }
    } else if ((out.columns | column | end) % 2 == 0) {
      UNROLL for (int j = 0; j < Pairs; ++j) {
        float2* to = (float2*)(out.values + first + j * ColumnStep);
        if (j * ColumnStep < room) *to = make_float2(v[i][j][0], v[i][j][1]);
      }
    } else {
      UNROLL for (int n = 0; n < 2 * Pairs; ++n) {
        const int at = n / 2 * ColumnStep + n % 2;
        if (at < room) (out.values + first)[at] = v[i][n / 2][n % 2];
      }
    }
  }
}
