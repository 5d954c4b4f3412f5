// quant/rounding.py's two passes over a matrix whose blocks lie along its rows, with the same bits as there.
//
// They run on the calling thread, since their callers spread pieces of a checkpoint over threads of their own.
#pragma once

#include <utility>

#include "runtime/engine.h"

namespace qk {

// Each block's lowest and highest value, widened to include zero.
std::pair<Tensor, Tensor> block_extremes(const Engine& engine, const Tensor& values, int64_t block);

// Codes from `least` to `most`, under a float32 scale and perhaps a zero point for each block.
Tensor round_blocks(const Engine& engine, const Tensor& values, int64_t block, const Tensor& scales,
                    const OptionalTensor& zero_points, int least, int most);

}  // namespace qk
