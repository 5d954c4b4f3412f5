// The dispatch table of float kernels, for the vector type whose vec.h is included first.
#pragma once

#include "isa/generic/attention.h"
#include "isa/generic/block_kernels.h"
#include "isa/generic/delta_rule.h"
#include "isa/generic/epilogue.h"
#include "isa/generic/float_tiles.h"
#include "isa/generic/image_kernels.h"
#include "isa/generic/logits.h"
#include "isa/generic/rowwise.h"

namespace qk {
namespace {

template <Storage kStorage>
constexpr TileKernel kFloatTile = tile_kernel < FloatTiles<kStorage>,
                     kStorage == Storage::f32 || kStorage == Storage::bf16 ? kTileRows : kFewRows > ;

constexpr FloatKernels float_kernels() {
  using enum Storage;
  return {
      .lanes = kLanes,
      .streams = {0, streams(1), streams(2), streams(3), streams(4)},
      .tile = {kFloatTile<f32>, kFloatTile<f16>, kFloatTile<bf16>, kFloatTile<int8>, kFloatTile<int4>},
      .widen = {nullptr, widen<f16>, widen<bf16>, widen<int8>, widen<int4>},
      .finish = finish,
      .finish_codes = finish_codes,
      .activate = activate,
      .add = add,
      .multiply = multiply,
      .hadamard = hadamard,
      .norm = norm,
      .transpose = transpose,
      .argmax = argmax,
      .divergence = divergence,
      .delta_rule = delta_rule,
      .attention = &kAttentionKernels,
      .images = kImageKernels,
      .blocks = kBlockKernels,
  };
}

}  // namespace
}  // namespace qk
