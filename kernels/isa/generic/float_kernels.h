// The table of float kernels, for the vector type whose vec.h comes first.
#pragma once

#include "isa/generic/block_kernels.h"
#include "isa/generic/float_tiles.h"
#include "isa/generic/image_kernels.h"
#include "isa/generic/rowwise.h"
#include "isa/generic/softmax.h"

namespace qk {
namespace {

template <Storage kStorage>
constexpr TileKernel kDirectTile = tile_kernel<FloatTile<kStorage>, kDirectRows>;

constexpr FloatKernels float_kernels() {
  using enum Storage;
  return {
      .lanes = kLanes,
      .tile = {tile_kernel<FloatTile<f32>>, kDirectTile<f16>, kDirectTile<bf16>, kDirectTile<int8>, kDirectTile<int4>},
      .widen = {nullptr, widen<f16>, widen<bf16>, widen<int8>, widen<int4>},
      .finish = finish,
      .activate = activate,
      .add = add,
      .multiply = multiply,
      .hadamard = hadamard,
      .norm = norm,
      .softmax_step = softmax_step,
      .argmax = argmax,
      .divergence = divergence,
      .images = kImageKernels,
      .blocks = kBlockKernels,
  };
}

}  // namespace
}  // namespace qk
