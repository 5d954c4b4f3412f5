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

// Refuses layers that differ in shape, and returns the first.
const Matrix& check_alike(const std::vector<SharedMatrix>& layers);

// The work of `grouped_linear`. Here a layer may have no rows, as long as one has some.
void multiply_grouped(Pool& pool, const std::vector<SharedMatrix>& layers, const std::vector<int64_t>& offsets,
                      const float* x, const std::vector<int64_t>& sources, Activation activation, float* y);

// Output rows from offsets[i] up to offsets[i + 1] are those of layers[i]. Output row j takes row rows[j] of `x`.
Tensor grouped_linear(const Engine& engine, const Tensor& x, const std::vector<SharedMatrix>& layers,
                      const Tensor& offsets, const Tensor& rows, Activation activation);

}  // namespace qk
