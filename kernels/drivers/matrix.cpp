#include "drivers/matrix.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace qk {
namespace {

// Longer rows are taken in slabs of this many bytes a group, so that several groups fit in the cache.
constexpr int64_t kSlabBytes = 48 << 10;
// Half of the smallest second-level cache of current server cores, less a panel.
constexpr int64_t kCachedInputBytes = 384 << 10;
constexpr int64_t kMostCachedGroups = 16;
// A bf16 weight widens in one operation, which so few rows repeat for less than a widened panel costs.
constexpr int64_t kMostBfloatRows = 4 * kGroupRows;
// Memory's latency times the bandwidth of one core.
constexpr int64_t kStreamAhead = 1 << 10;
// In shorter rows, more codes are near the largest, so splitting them gains little.
constexpr int64_t kLeastSplitInputs = 256;

const IntegerKernels* integer_kernels_for(const KernelSet& kernels, const Weights& weights) {
  if (weights.storage == Storage::int4) return kernels.int4;
  const bool long_rows = weights.quantized() && weights.blocks() == 1 && weights.width() >= kLeastSplitInputs;
  return long_rows && kernels.split_int8 ? kernels.split_int8 : kernels.int8;
}

int bits_of(Storage storage) {
  constexpr int kBits[kStorages] = {32, 16, 16, 8, 4};
  return kBits[int(storage)];
}

// Prefetching past the end of a buffer is harmless, but pointer arithmetic there is not defined.
std::uintptr_t beyond(const void* data, int64_t bytes) { return reinterpret_cast<std::uintptr_t>(data) + bytes; }

}  // namespace

Matrix::Matrix(const Engine& engine, const Weights& weights, const OptionalTensor& bias, InputPlan plan, bool gated)
    : floats_(*engine.kernels().floats),
      integers_(plan.quantized ? integer_kernels_for(engine.kernels(), weights) : nullptr),
      transforms_(std::move(plan.transforms)),
      storage_(weights.storage),
      gated_(gated),
      half_scales_(weights.quantized() && weights.scales.dtype == Dtype::f16),
      zero_points_(weights.zero_points.has_value()),
      inputs_(weights.width()),
      outputs_(weights.rows() / (gated ? 2 : 1)),
      block_(weights.quantized() ? weights.block : kChunk) {
  const bool affine_inputs = plan.quantized && plan.affine, affine = affine_inputs || zero_points_ || weights.offsets;
  require(weights.quantized() || !plan.quantized, "A float weight takes float inputs.");
  require(!gated || weights.rows() % 2 == 0, "A gated layer needs an even number of outputs.");
  require(!affine_inputs || weights.blocks() == 1, "Affine activations need weights with one scale per channel.");
  require(-128 <= plan.zero_point && plan.zero_point <= 127, "An input's zero point must fit in 8 bits.");
  require(!weights.offsets || (plan.quantized && !affine_inputs), "Offsets need symmetric int8 activations.");
  require(plan.shared_blocks > 0 && weights.blocks() % plan.shared_blocks == 0, "Whole runs of blocks share a scale.");
  for (const Transform& transform : transforms_) transform.check_width(inputs_);
  if (bias) bias->expect(Dtype::f32, {weights.rows()});

  const int64_t span = round_up(block_, kChunk);
  const bool biased = half_scales_ && !affine && span * 127 * 128 < 1 << 22;
  quant_ = {
      .blocks = ceil_div(inputs_, block_),
      .span = span,
      .header_bytes = !integers_ ? 0 : int(affine ? sizeof(BlockHeader) : offsetof(BlockHeader, sum)),
      .offset = integers_ ? integers_->offset : 1 << (weights.quantized() ? bits_of(storage_) - 1 : 0),
      .start_bias = biased ? kFloatBias : 0,
      .affine = affine_inputs,
      .fixed = plan.scale.has_value(),
      .scale = plan.scale.value_or(0),
      .zero_point = plan.zero_point,
      .shared_blocks = plan.shared_blocks,
  };
  const int scale_bytes = !weights.quantized() ? 0 : (half_scales_ ? 2 : 4) + (zero_points_ ? 2 : 0);
  panel_block_bytes_ = panel_width() * (scale_bytes + span * bits_of(storage_) / 8);
  group_block_bytes_ = quant_.header_bytes + span * kGroupRows * (integers_ ? integers_->code_bytes : 4);
  // Slabs depend on the layer alone, so a row's result does not depend on the rows beside it.
  slab_blocks_ = ceil_div(quant_.blocks, ceil_div(group_bytes(), kSlabBytes));
  if (integers_ && integers_->split_codes) {
    const int64_t entries = (affine_inputs ? 2 : 1) * span / 4 * kGroupRows;
    excess_bytes_ = round_up(int64_t(sizeof(ExcessList) + entries * sizeof(Excess)), kCacheLine);
  }

  panels_ = lasting_buffer(checked_product({panels(), panel_bytes()}));
  const int64_t columns = panels() * panel_width();
  if (bias) bias_.resize(columns);
  if (weights.offsets) offsets_.resize(columns * quant_.blocks);
  if (affine_inputs) column_sums_.resize(columns);
  engine.pool().run_ranges(panels(), (64 << 10) / panel_bytes(), [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) pack_panel(weights, floats_or_null(bias), panel);
  });
}

int64_t Matrix::cached_groups() const {
  return std::clamp<int64_t>(kCachedInputBytes / (slab_blocks_ * group_block_bytes_), 4, kMostCachedGroups);
}

void Matrix::fill_row(const float* x, uint8_t* group, int row) const {
  thread_local Scratch transformed_room, padded_room;
  const bool rotated = !transforms_.empty() && !transforms_.back().multipliers;
  const int fetched = (rotated ? kChunk / 2 : kChunk) * sizeof *x;
  const std::uintptr_t unfetched = beyond(x + inputs_, rotated ? inputs_ * sizeof *x / 2 : 0);
  if (!transforms_.empty()) x = transform(floats_, transforms_, x, transformed_room.get<float>(inputs_), inputs_);
  const int64_t padded_inputs = quant_.blocks * quant_.span;
  if (padded_inputs != inputs_) {
    float* padded = padded_room.get<float>(padded_inputs);
    std::fill_n(padded, padded_inputs, 0.0f);
    const int64_t piece = block_ == quant_.span ? inputs_ : block_;
    for (int64_t from = 0, to = 0; from < inputs_; from += piece, to += quant_.span) {
      std::copy_n(x + from, std::min(piece, inputs_ - from), padded + to);
    }
    x = padded;
  }
  if (integers_) return integers_->quantize_row(quant_, x, group, row, unfetched, fetched);
  float* out = reinterpret_cast<float*>(group) + row * kChunk;
  for (int64_t at = 0; at < padded_inputs; at += kChunk) std::memcpy(out + at * kGroupRows, x + at, kChunk * sizeof *x);
}

int Matrix::streams(int64_t rows) const {
  if (rows > kFewRows || !column_sums_.empty()) return 1;
  return takes_any_streams(rows) ? integers_->most_streams : floats_.streams[rows];
}

Tile Matrix::tile_at(const uint8_t* groups, int64_t panel, int64_t first_block, float* sums) const {
  return {
      .inputs = groups + first_block * group_block_bytes_,
      .weights = panels_.get() + panel * panel_bytes() + first_block * panel_block_bytes_,
      .sums = sums,
      .blocks = std::min(slab_blocks_, quant_.blocks - first_block),
      .span = quant_.span,
      .accumulate = first_block > 0,
      .half_scales = half_scales_,
      .zero_points = zero_points_,
      .biased = quant_.start_bias != 0,
      .header_bytes = quant_.header_bytes,
      .column_sums = column_sums_.empty() ? nullptr : &column_sums_[panel * panel_width()],
      .apart = 0,
      .streams = 1,
      .ahead = 0,
      .ahead_lines = 0,
      .scattered = nullptr,
  };
}

void Matrix::add_offsets(const uint8_t* group, int rows, int64_t panel, float* sums) const {
  if (!offsets_.empty())
    integers_->add_offsets(quant_, group, &offsets_[panel * quant_.blocks * panel_width()], rows, sums);
}

// One core reads several distant runs of memory faster than one. Returns the first panel that is left over.
int64_t Matrix::multiply_streams(const uint8_t* group, int rows, int64_t first_panel, int64_t end_panel,
                                 const Destination& destination) const {
  const int64_t most = streams(rows), given = end_panel - first_panel;
  if (most == 1 || given < 2) return first_panel;
  const int64_t taken = takes_any_streams(rows) ? given : given / most * most, length = ceil_div(taken, most);
  alignas(kCacheLine) float sums[kGroupRows * 2 * kMostLanes];
  for (int64_t panel = first_panel; panel < first_panel + length; ++panel) {
    const int count = int(ceil_div(first_panel + taken - panel, length));
    for (int64_t first = 0; first < quant_.blocks; first += slab_blocks_) {
      Tile tile = tile_at(group, panel, first, sums);
      tile.apart = length * panel_bytes();
      tile.streams = count;
      kernel()(tile, rows);
    }
    for (int stream = 0; stream < count; ++stream) {
      float* own = sums + stream * rows * panel_width();
      add_offsets(group, rows, panel + stream * length, own);
      finish(epilogue(own, 0, rows, panel + stream * length, destination), destination);
    }
  }
  return first_panel + taken;
}

void Matrix::multiply(const uint8_t* groups, int64_t rows, int64_t first_panel, int64_t end_panel,
                      const Destination& destination) const {
  if (rows <= kFewRows) first_panel = multiply_streams(groups, int(rows), first_panel, end_panel, destination);
  thread_local Scratch sums_room;
  const int64_t slab = slab_blocks_, blocks = quant_.blocks;
  // Over several slabs, every group and panel keeps its own sums.
  const int64_t panel_sums = slab < blocks ? round_up(rows, kGroupRows) * panel_width() : 0;
  float* sums =
      sums_room.get<float>(std::max<int64_t>((end_panel - first_panel) * panel_sums, kGroupRows * panel_width()));
  FetchList results;
  const Stretch written = destination.written(1), added = destination.added(1);
  const int64_t floats = panel_outputs() * written.bytes / 4, stride = destination.stride * written.bytes / 4;
  const int64_t to_residual = int64_t(beyond(added.start, 0) - beyond(written.start, 0)) / 4;
  for (int64_t row = 0; row < std::min<int64_t>(rows, kGroupRows); ++row) {
    results.add(row * stride, floats);
    if (added.bytes == written.bytes) results.add(row * stride + to_residual, floats);
  }
  for (int64_t first = 0; first < blocks; first += slab) {
    for (int64_t panel = first_panel; panel < end_panel; ++panel) {
      const bool last_slab = first + slab >= blocks, turning = panel + 1 == end_panel;
      // Next come this slab of the next panel, the next slab of the first panel, or the next caller's first panel.
      int64_t next = panel_bytes();
      if (turning)
        next = last_slab ? next - first * panel_block_bytes_ : (first_panel - panel) * next + slab * panel_block_bytes_;
      Tile tile = tile_at(groups, panel, first, sums + (panel - first_panel) * panel_sums);
      tile.ahead = beyond(tile.weights, next);
      multiply_slab(tile, rows, panel, last_slab ? &destination : nullptr, results);
    }
  }
}

void Matrix::multiply_slab(Tile tile, int64_t rows, int64_t panel, const Destination* destination,
                           const FetchList& results) const {
  thread_local Scratch wide_room;
  const int64_t chunks = tile.blocks * tile.span / kChunk;
  const bool own_sums = tile.accumulate || !destination;
  TileKernel multiply = kernel();

  // The groups share out the prefetching of the next weights, so that memory and arithmetic overlap throughout.
  int64_t unfetched = ceil_div(tile.blocks * panel_block_bytes_, kCacheLine * chunks);
  const int64_t lines = ceil_div(unfetched * kGroupRows, rows);
  if (!integers_ && storage_ != Storage::f32 && rows > (storage_ == Storage::bf16 ? kMostBfloatRows : kFewRows)) {
    float* wide = wide_room.get<float>(chunks * kChunk * panel_width());
    floats_.widen[int(storage_)](tile, wide);
    tile.weights = reinterpret_cast<const uint8_t*>(wide);
    multiply = floats_.tile[int(Storage::f32)];
  } else if (rows <= kFewRows) {
    tile.ahead = beyond(tile.weights, kStreamAhead);
  }

  Scattered prefetches = results.over(chunks / 2);
  tile.scattered = &prefetches;
  const uint8_t* inputs = tile.inputs;
  for (int64_t row = 0; row < rows; row += kGroupRows) {
    const int height = int(std::min<int64_t>(kGroupRows, rows - row));
    tile.inputs = inputs + row / kGroupRows * group_bytes();
    tile.ahead_lines = int(std::min(lines, unfetched));
    if (destination) {
      const Epilogue ending = epilogue(tile.sums, row, height, panel, *destination);
      results.aim(prefetches, ending.out ? static_cast<void*>(ending.out) : ending.codes.out);
      if (offsets_.empty()) {
        complete(multiply, tile, ending, *destination);
      } else {
        multiply(tile, height);
        add_offsets(tile.inputs - (quant_.blocks - tile.blocks) * group_block_bytes_, height, panel, tile.sums);
        finish(ending, *destination);
      }
    } else {
      multiply(tile, height);
    }
    unfetched -= tile.ahead_lines;
    tile.ahead += tile.ahead_lines * chunks * kCacheLine;
    if (own_sums) tile.sums += kGroupRows * panel_width();
  }
}

}  // namespace qk
