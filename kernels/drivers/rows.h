// Operations that treat each row, or each value, on its own.
#pragma once

#include <vector>

#include "drivers/weights.h"
#include "runtime/engine.h"

namespace qk {

struct Norm {
  void check_width(int64_t width) const;
  RowNorm view() const { return {kind, floats_or_null(weight), floats_or_null(bias), eps}; }

  NormKind kind;
  OptionalTensor weight, bias;
  double eps;
};

// An embedding. Rows are read in place, so a memory-mapped one is never loaded whole.
struct Embedding {
  Embedding(Weights weights, std::vector<Transform> transforms);

  Weights weights;
  std::vector<Transform> transforms;
};

enum class TokenPooling { first, last, mean, max, mean_sqrt_len, weighted_mean };

Tensor norm(const Engine& engine, const Tensor& x, const Norm& layer);
Tensor embed(const Engine& engine, const Tensor& ids, const Embedding& embedding);
Tensor activate(const Engine& engine, const Tensor& x, Activation activation);
Tensor add(const Engine& engine, const Tensor& a, const Tensor& b);
Tensor multiply(const Engine& engine, const Tensor& a, const Tensor& b);
Tensor scale(const Engine& engine, const Tensor& x, float factor);
Tensor concat(const Engine& engine, const std::vector<Tensor>& parts);
Tensor take_rows(const Engine& engine, const Tensor& x, const Tensor& rows);
Tensor sum_rows(const Engine& engine, const Tensor& x, const Tensor& rows, const Tensor& weights);
Tensor prepend_row(const Engine& engine, const Tensor& x, const Tensor& row);
Tensor pool_tokens(const Engine& engine, const Tensor& x, const Tensor& offsets, TokenPooling mode);

}  // namespace qk
