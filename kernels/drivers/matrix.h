// Weights packed into panels, and their matmul with groups of input rows. isa/table.h gives both layouts.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "drivers/destination.h"
#include "drivers/fetch_list.h"
#include "drivers/weights.h"
#include "isa/compiler.h"
#include "runtime/engine.h"

namespace qk {

// With fewer groups of rows than this, a task waits for its weights.
constexpr int64_t kLeastBandGroups = 4;
constexpr int64_t kExtremeFloats = 2 * kMostLanes;
// Shared by all layers, so that it stays in the cache.
alignas(kCacheLine) inline constexpr float kNoBias[2 * kMostLanes] = {};

class Matrix {
 public:
  // A gated matrix holds the gate's rows and then the up projection's.
  Matrix(const Engine& engine, const Weights& weights, const OptionalTensor& bias, InputPlan plan, bool gated);

  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return outputs_; }  // after gating
  bool gated() const { return gated_; }
  int panel_width() const { return 2 * floats_.lanes; }
  int64_t panels() const { return ceil_div(outputs_, panel_outputs()); }
  int64_t panel_bytes() const { return quant_.blocks * panel_block_bytes_; }
  int64_t group_bytes() const { return quant_.blocks * group_block_bytes_ + excess_bytes_; }
  // How many groups `multiply` should get at a time, so that they stay in the cache while the panels pass.
  int64_t cached_groups() const;
  // How many panels `multiply` reads side by side for this many rows, and whether it can read fewer so too.
  int streams(int64_t rows) const;
  bool takes_any_streams(int64_t rows) const { return integers_ && rows == 1; }

  const FloatKernels& floats() const { return floats_; }
  const IntegerKernels* integers() const { return integers_; }  // null where inputs stay float
  const ActivationQuant& quant() const { return quant_; }       // its blocks and span hold for float inputs too

  // Transforms and quantizes `inputs()` floats into a row of a group, and prefetches as many that follow them.
  void fill_row(const float* x, uint8_t* group, int row) const;
  // Splits a filled group's codes, where its kernels could saturate. Every group needs this before `multiply`.
  void close_group(uint8_t* group, int64_t rows) const {
    if (excess_bytes_) integers_->split_codes(quant_, group, int(rows));
  }

  // The outputs of some panels, for `rows` rows in consecutive groups. It runs on the calling thread.
  void multiply(const uint8_t* groups, int64_t rows, int64_t first_panel, int64_t end_panel,
                const Destination& destination) const;

  // Where the weights stay in the cache, one group through all panels reads and writes memory in order, and what the
  // next group needs can be prefetched meanwhile.
  bool stays_cached() const;
  void multiply_cached(const uint8_t* group, int rows, const Destination& destination,
                       std::span<const Stretch> upcoming) const;

 private:
  int panel_outputs() const { return gated_ ? floats_.lanes : panel_width(); }
  // The row of the weights in a panel's column, or -1 past the last.
  int64_t source_row(int64_t panel, int column) const;
  void pack_panel(const Weights& weights, const float* bias, int64_t panel);
  TileKernel kernel() const { return integers_ ? integers_->tile : floats_.tile[int(storage_)]; }
  Tile tile_at(const uint8_t* groups, int64_t panel, int64_t first_block, float* sums) const;
  Epilogue epilogue(const float* sums, int64_t row, int rows, int64_t panel, const Destination& to) const;
  void add_offsets(const uint8_t* group, int rows, int64_t panel, float* sums) const;
  void finish(const Epilogue& ending, const Destination& to) const;
  void complete(TileKernel multiply, const Tile& tile, const Epilogue& ending, const Destination& to) const;
  int64_t multiply_streams(const uint8_t* group, int rows, int64_t first_panel, int64_t end_panel,
                           const Destination& destination) const;
  void multiply_slab(Tile tile, int64_t rows, int64_t panel, const Destination* destination,
                     const FetchList& results) const;

  const FloatKernels& floats_;
  const IntegerKernels* integers_;
  std::vector<Transform> transforms_;
  Storage storage_;
  bool gated_, half_scales_, zero_points_;
  int64_t inputs_, outputs_, block_;
  ActivationQuant quant_;
  int64_t panel_block_bytes_, group_block_bytes_, slab_blocks_;
  int64_t excess_bytes_ = 0;  // the room after a group for its ExcessList, of which little is touched
  Buffer panels_;
  std::vector<float> bias_;           // [panel][column], where there is one
  std::vector<float> offsets_;        // [panel][block][column], where the weights have them
  std::vector<int32_t> column_sums_;  // [panel][column], for affine inputs
};

// These run for each tile, so they are inlined.

QK_INLINE Epilogue Matrix::epilogue(const float* sums, int64_t row, int rows, int64_t panel,
                                    const Destination& to) const {
  const int64_t column = panel * panel_outputs(), at = row * to.stride + column;
  const auto placed = [=](auto* pointer) { return pointer ? pointer + at : nullptr; };
  return {
      .sums = sums,
      .bias = bias_.empty() ? kNoBias : &bias_[panel * panel_width()],
      .residual = placed(to.residual),
      .out = placed(to.out),
      .stride = to.stride,
      .rows = rows,
      .columns = int(std::min<int64_t>(panel_outputs(), outputs_ - column)),
      .activation = to.activation,
      .gated = gated_,
      .extremes = to.extremes ? to.extremes + row / kGroupRows * kExtremeFloats : nullptr,
      .codes = {placed(to.codes.residual), placed(to.codes.out), to.codes.residual_scale, to.codes.out_scale},
  };
}

QK_INLINE void Matrix::finish(const Epilogue& ending, const Destination& to) const {
  if (!ending.codes.out && !ending.codes.residual) return floats_.finish(ending);
  if (!floats_.finish_codes(ending)) to.not_finite->store(true, std::memory_order_relaxed);
}

QK_INLINE void Matrix::complete(TileKernel multiply, const Tile& tile, const Epilogue& ending,
                                const Destination& to) const {
  const Done done = integers_ && integers_->whole ? integers_->whole(tile, ending) : Done::nothing;
  if (done == Done::nothing) multiply(tile, ending.rows);
  if (done != Done::all) finish(ending, to);
}

}  // namespace qk
