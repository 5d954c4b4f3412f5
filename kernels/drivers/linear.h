// A linear layer: rounding the inputs and sharing the product among threads.
#pragma once

#include "drivers/matrix.h"

namespace qk {

Tensor linear(const Engine& engine, const Tensor& x, std::shared_ptr<const Matrix> matrix, Activation activation,
              const OptionalTensor& residual);

}  // namespace qk
