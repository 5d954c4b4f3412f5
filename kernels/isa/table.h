// What an instruction set provides, and the layouts that its kernels share with the drivers.
//
// Kernels hold no state, allocate nothing and start no threads. Files compiled for an instruction set include this
// header, so it defines no function: the linker could pick such a copy for code that runs on any CPU.
//
// A micro-kernel (a tile) multiplies a GROUP of up to 12 input rows by a PANEL of outputs, two vectors wide, into float
// sums[12][2 * lanes]. Both operands are a run of blocks, each padded with zeros to `span` inputs.
//
//   block of a group   BlockHeader (integer codes only), then [span / 16][12 rows][16 codes or floats]
//   block of a panel   scales[2 * lanes] and f16 zero points[2 * lanes] where it has them, then 32-bit words
//                      [step][2 * lanes], each with an output's next 1 (f32), 2 (16-bit) or 4 (int8) weights.
//                      Where inputs have 16-bit codes, int8 has 16-bit words, of two weights.
//                      Int4 has [step][lanes]: low halves of bytes are the first vector's, high ones the second's.
#pragma once

#include <cstddef>
#include <cstdint>

#include "isa/image_table.h"

namespace qk {

using std::int16_t, std::int32_t, std::int64_t, std::int8_t, std::uint16_t, std::uint32_t, std::uint8_t;

// 12 rows by 2 vectors fill 24 of 32 registers. Sets with 16 registers take a group in halves.
constexpr int kGroupRows = 12;
constexpr int kChunk = 16;
constexpr int kMostLanes = 16;
// Up to this many rows, a matmul is bound by memory bandwidth.
constexpr int kFewRows = 4;
constexpr int kCacheLine = 64;

// The bits of the float 1.5 * 2^23. Added to an integer under 2^22 in size, they give the bits of that float plus it.
constexpr int32_t kFloatBias = 0x4B400000;

enum class Activation { none, relu, gelu, gelu_tanh, silu, tanh, sigmoid, quick_gelu };
enum class Storage { f32, f16, bf16, int8, int4 };
constexpr int kStorages = 5;

// `sum` and `zero_point` are present only where the weights have offsets, or the weights or the inputs are affine.
struct BlockHeader {
  int32_t start[kGroupRows];  // ActivationQuant::start_bias - ActivationQuant::offset * sum: what the integer sums
                              // start from
  float scale[kGroupRows];
  int32_t sum[kGroupRows];  // of the block's codes
  int32_t zero_point[kGroupRows];
};

// What `split_codes` took out of four codes of a row. Their weights are at `step`, counted back from the block's end.
struct Excess {
  int32_t step, codes;
};

// This follows a group that was split, and Excess[][kGroupRows] follows it. Rows with fewer entries are padded with
// zeros.
struct ExcessList {
  int32_t counts[kGroupRows];
};

// How a group's activations are quantized.
struct ActivationQuant {
  int64_t blocks;
  int64_t span;
  int header_bytes;
  int32_t offset;      // what was added to each weight code
  int32_t start_bias;  // kFloatBias or 0
  bool affine;
  bool fixed;  // static: `scale` and `zero_point` are given
  float scale;
  int32_t zero_point;
  int64_t shared_blocks = 1;  // so many consecutive blocks share one dynamic, symmetric scale
};

// The scales of a group's rows, where they were found beforehand.
struct RowScales {
  float scale[kGroupRows];
  int32_t zero_point[kGroupRows];
};

// Cache lines that lie rows apart, which no prefetcher follows. Asked for together they stall the core, so tiles ask
// for a few with each chunk, and leave `next` at the rest.
struct Scattered {
  std::uintptr_t base;
  const std::uintptr_t *next, *end;  // bytes from `base`
  int64_t each;
};

struct Tile {
  const uint8_t* inputs;
  const uint8_t* weights;
  float* sums;
  int64_t blocks;
  int64_t span;  // a multiple of kChunk, except with f32 weights
  bool accumulate;
  bool half_scales;
  bool zero_points;
  bool biased;  // starts hold kFloatBias, which spares a conversion a block; needs half_scales and nothing affine
  int header_bytes;
  const int32_t* column_sums;  // of codes less their zero points; given for affine inputs, which have one block
  // Where not 0, `streams` panels this many bytes apart are read side by side, and their sums follow each other.
  // That is FloatKernels' streams[rows], or for one row of integers, from 2 to IntegerKernels' `most_streams`.
  int64_t apart;
  int streams;
  std::uintptr_t ahead;  // prefetched into the cache meanwhile, `ahead_lines` cache lines for each chunk
  int ahead_lines;
  Scattered* scattered;  // may be null
};

// A static quantization. A value is (code - zero_point) * scale, where code - zero_point is from `least` to `most`.
struct StaticScale {
  float scale, inverse, least, most;
  int32_t zero_point;
};

// Where an Epilogue's residual or output is int8, these take the place of its floats. Either may be null.
struct EpilogueCodes {
  const int8_t* residual;
  int8_t* out;
  const StaticScale *residual_scale, *out_scale;
};

// out = activation(sums + bias + residual), or where gated, activation(first vector) * second vector.
struct Epilogue {
  const float* sums;
  const float* bias;      // [2 * lanes]
  const float* residual;  // may be null
  float* out;
  int64_t stride;  // floats between rows of `out`, and of `residual`
  int rows;
  int columns;
  Activation activation;
  bool gated;
  float* extremes;  // may be null: 2 * lanes floats that come to include the lowest and highest output, or a NaN
  EpilogueCodes codes;
};

enum class NormKind { layer, rms, l2 };

struct RowNorm {
  NormKind kind;
  const float* weight;  // may be null
  const float* bias;    // may be null
  double eps;
};

struct Divergence {
  double kl;
  double expected_log_total;  // log of the sum of exp(logit - peak)
  double actual_log_total;
};

struct AttentionKernels;  // in isa/attention_table.h

using TileKernel = void (*)(const Tile&, int rows);

// One head of one sequence under the gated delta rule. The queries, keys and values of a token lie `stride` floats
// after those of the token before.
struct DeltaRule {
  const float *queries, *keys, *values;
  const float *decays, *betas;  // [tokens]
  float* state;                 // [key_dim][value_dim]
  float* out;                   // [tokens][value_dim]
  float* scratch;               // [key_dim][4 * lanes]
  int64_t tokens, stride, key_dim, value_dim;
};

struct FloatKernels {
  int lanes;
  int streams[kFewRows + 1];
  TileKernel tile[kStorages];  // float inputs; best for up to kFewRows rows, except with f32 and bf16
  // A tile's weights as an f32 panel, for more rows than that.
  void (*widen[kStorages])(const Tile&, float* panel);
  void (*finish)(const Epilogue&);
  // `finish` with int8 codes, for a whole panel and a ReLU at most. False if a value to quantize was not finite.
  bool (*finish_codes)(const Epilogue&);
  void (*activate)(const float* x, float* y, int64_t count, Activation);
  void (*add)(const float* a, const float* b, float* y, int64_t count);
  void (*multiply)(const float* a, const float* b, float* y, int64_t count);
  // Of `x` times `multipliers`, which may be null. Half of `count` floats are prefetched from `ahead` meanwhile.
  void (*hadamard)(const float* x, const float* multipliers, float* y, int64_t count, int size, float gain,
                   std::uintptr_t ahead);
  void (*norm)(const RowNorm&, const float* x, float* y, int64_t count);
  // 2 * lanes rows of 32-bit words become the columns of a panel. A null row gives zeros.
  void (*transpose)(const void* const* rows, int64_t words, void* panel);
  // The first index of the largest value, or of a NaN.
  int64_t (*argmax)(const float* x, int64_t count);
  // NaN where a row is not finite. The peaks are the rows' largest values; `scratch` holds 2 * (count + lanes) floats.
  Divergence (*divergence)(const float* expected, const float* actual, int64_t count, float expected_peak,
                           float actual_peak, float* scratch);
  void (*delta_rule)(const DeltaRule&);
  const AttentionKernels* attention;
  ImageKernels images;
  BlockKernels blocks;
};

// How much of a tile's work a kernel did: none, up to its `sums`, or its Epilogue too.
enum class Done { nothing, sums, all };

struct IntegerKernels {
  int code_bytes;  // of an input's code in a group: 1 or 2
  int32_t offset;  // added to quantized weights when they are packed, since x86 takes one unsigned operand
  int most_streams;
  // `x` holds blocks * span floats. With each chunk of them, `step` more bytes are prefetched from `ahead`.
  void (*quantize_row)(const ActivationQuant&, const float* x, uint8_t* group, int row, std::uintptr_t ahead, int step);
  TileKernel tile;
  // A quicker way to the same bits as `tile` and `finish`, for a full group with a scale per channel. May be null.
  Done (*whole)(const Tile&, const Epilogue&);
  // Adds each block's dequantized sum of inputs times its offsets[block][2 * lanes] to a panel's sums.
  void (*add_offsets)(const ActivationQuant&, const uint8_t* group, const float* offsets, int rows, float* sums);
  // Rows that lie `stride` floats apart. Dynamic affine inputs need `known` scales.
  void (*quantize_group)(const ActivationQuant&, const float* x, int64_t stride, int rows, const RowScales* known,
                         uint8_t* group);
  // Blocks that lie end to end, to codes that do too, with each block's sum. They take the `known` scale and the given
  // zero point, and may then be of any size, or else find their `scales`.
  void (*quantize_spans)(const ActivationQuant&, const float* x, const float* known, uint8_t* codes, float* scales,
                         int32_t* sums);
  // A group of one block, from pixels that are already quantized with the static scale. They are listed as
  // [tap][row of the group], and are whole chunks. Null for int4 weights.
  void (*gather_codes)(const ActivationQuant&, const int8_t* const* pixels, int64_t taps, int64_t channels,
                       uint8_t* group);
  // Where not null, a filled group needs this before its tiles. It has one block, and room for an ExcessList with an
  // entry for each four codes, or two where they are affine.
  void (*split_codes)(const ActivationQuant&, uint8_t* group, int rows);
};

struct KernelSet {
  const char* name;
  const FloatKernels* floats;
  const IntegerKernels* int8;
  const IntegerKernels* int4;
  const IntegerKernels* split_int8 = nullptr;  // faster than `int8` for long rows with one scale, where the set has it
};

}  // namespace qk
