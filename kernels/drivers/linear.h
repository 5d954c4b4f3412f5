// Linear layers, alone or grouped: quantizing the activations and sharing the matmul among threads.
#pragma once

#include "drivers/matrix.h"

namespace qk {

// A recorded step keeps its matrix alive.
struct SharedMatrix {
  SharedMatrix(const Engine& engine, const Weights& weights, const OptionalTensor& bias, const InputPlan& plan,
               bool gated)
      : matrix(std::make_shared<Matrix>(engine, weights, bias, plan, gated)) {}

  std::shared_ptr<const Matrix> matrix;
};

// The matmul of `rows` rows in groups that are already filled.
void multiply_groups(Pool& pool, const Matrix& matrix, const uint8_t* groups, int64_t rows, const Destination& whole);

Tensor linear(const Engine& engine, const Tensor& x, const SharedMatrix& layer, Activation activation,
              const OptionalTensor& residual);

// Output rows from offsets[i] up to offsets[i + 1] are those of layers[i]. Output row j takes row rows[j] of `x`.
Tensor grouped_linear(const Engine& engine, const Tensor& x, const std::vector<SharedMatrix>& layers,
                      const Tensor& offsets, const Tensor& rows, Activation activation);

}  // namespace qk
