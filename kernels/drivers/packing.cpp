// Packing row-major weights into a Matrix's panels.
#include <algorithm>
#include <bit>
#include <cstring>

#include "drivers/matrix.h"

namespace qk {
namespace {

static_assert(std::endian::native == std::endian::little);

// The f16 bits of a whole number under 2048 in size.
uint16_t whole_to_half(int value) {
  const uint32_t bits = std::bit_cast<uint32_t>(float(value));
  return uint16_t(value == 0 ? 0 : (bits >> 16 & 0x8000) | (((bits & 0x7FFFFFFF) >> 13) - (112 << 10)));
}

void arrange_int8(const uint32_t* words, int64_t count, int32_t offset, uint32_t* out) {
  const uint32_t flip = offset ? 0x80808080 : 0;
  for (int64_t index = 0; index < count; ++index) out[index] = words[index] ^ flip;
}

// Each step of four weights becomes two steps of two.
void arrange_pairs(const uint32_t* words, int64_t steps, int columns, uint16_t* out) {
  for (int64_t step = 0; step < steps; ++step, words += columns, out += 2 * columns) {
    for (int column = 0; column < columns; ++column) {
      out[column] = uint16_t(words[column] ^ 0x8080);
      out[columns + column] = uint16_t(words[column] >> 16 ^ 0x8080);
    }
  }
}

void arrange_int4(const uint32_t* words, int64_t steps, int lanes, uint32_t* out) {
  for (int64_t step = 0; step < steps; ++step, words += 2 * lanes, out += lanes) {
    for (int lane = 0; lane < lanes; ++lane) {
      out[lane] = ((words[lane] & 0x0F0F0F0F) | (words[lanes + lane] & 0x0F0F0F0F) << 4) ^ 0x88888888;
    }
  }
}

// A block's scales and zero points, for the rows in `sources`. Returns where its codes go.
uint8_t* pack_scales(const Weights& weights, const int64_t* sources, int columns, int64_t block, uint8_t* out) {
  const int64_t blocks = weights.blocks();
  const auto gather = [&]<class T>(auto value) {
    for (int column = 0; column < columns; ++column, out += sizeof(T)) {
      if (sources[column] >= 0) *reinterpret_cast<T*>(out) = value(sources[column] * blocks + block);
    }
  };
  if (weights.scales.dtype == Dtype::f16) {
    gather.operator()<uint16_t>([&](int64_t at) { return weights.scales.as<uint16_t>()[at]; });
  } else {
    gather.operator()<float>([&](int64_t at) { return weights.scales.floats()[at]; });
  }
  if (weights.zero_points) {
    gather.operator()<uint16_t>([&](int64_t at) { return whole_to_half(weights.zero_points->as<int8_t>()[at]); });
  }
  return out;
}

// Padding counts too: its code is 0, and the inputs that meet it are at their zero point.
int32_t column_sum(const Weights& weights, int64_t row, int64_t span) {
  const int8_t* codes = weights.values.as<int8_t>() + row * weights.width();
  uint32_t sum = weights.zero_points ? uint32_t(-span * weights.zero_points->as<int8_t>()[row]) : 0;
  for (int64_t at = 0, width = weights.width(); at < width; ++at) sum += uint32_t(codes[at]);
  return int32_t(sum);
}

}  // namespace

int64_t Matrix::source_row(int64_t panel, int column) const {
  const int64_t output = panel * panel_outputs() + column % panel_outputs();
  return output < outputs_ ? output + column / panel_outputs() * outputs_ : -1;
}

void Matrix::pack_panel(const Weights& weights, const float* bias, int64_t panel) {
  thread_local Scratch padded_room, words_room;
  const int columns = panel_width();
  const int64_t item = item_bytes(weights.values.dtype), span_bytes = quant_.span * item;
  const int64_t row_bytes = inputs_ * item, padded_bytes = quant_.blocks * span_bytes;
  uint8_t* padded = padded_room.get<uint8_t>(columns * padded_bytes);
  const void* rows[2 * kMostLanes] = {};
  int64_t sources[2 * kMostLanes];
  for (int column = 0; column < columns; ++column) {
    const int64_t source = sources[column] = source_row(panel, column);
    if (source < 0) continue;
    const uint8_t* row = weights.values.as<uint8_t>() + source * row_bytes;
    uint8_t* copy = padded + column * padded_bytes;
    rows[column] = padded_bytes == row_bytes ? row : std::memset(copy, 0, padded_bytes);
    for (int64_t from = 0; padded_bytes != row_bytes && from < row_bytes; from += block_ * item, copy += span_bytes) {
      std::memcpy(copy, row + from, std::min(block_ * item, row_bytes - from));
    }
    if (bias) bias_[panel * columns + column] = bias[source];
    for (int64_t block = 0; weights.offsets && block < quant_.blocks; ++block) {
      offsets_[(panel * quant_.blocks + block) * columns + column] =
          weights.offsets->floats()[source * quant_.blocks + block];
    }
    if (!column_sums_.empty()) column_sums_[panel * columns + column] = column_sum(weights, source, quant_.span);
  }

  uint8_t* next = panels_.get() + panel * panel_bytes();
  if (!weights.quantized()) return floats_.transpose(rows, padded_bytes / 4, next);
  const int64_t steps = span_bytes / 4;
  uint32_t* words = words_room.get<uint32_t>(quant_.blocks * steps * columns);
  floats_.transpose(rows, padded_bytes / 4, words);
  for (int64_t block = 0; block < quant_.blocks; ++block, words += steps * columns, next += panel_block_bytes_) {
    uint8_t* start = pack_scales(weights, sources, columns, block, next);
    auto* out = reinterpret_cast<uint32_t*>(start);
    if (storage_ == Storage::int4) arrange_int4(words, steps, floats_.lanes, out);
    if (storage_ == Storage::int8 && integers_ && integers_->code_bytes == 2) {
      arrange_pairs(words, steps, columns, reinterpret_cast<uint16_t*>(start));
    } else if (storage_ == Storage::int8) {
      arrange_int8(words, steps * columns, quant_.offset, out);
    }
  }
}

}  // namespace qk
