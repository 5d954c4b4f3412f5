// Transposes, poolings, depthwise sums and the passes of a group norm. Lanes are channels.
#pragma once

#include "isa/generic/math.h"

namespace qk {
namespace {

// Each round moves the low bit of an element's index to the top, so log2(kLanes) rounds swap row and column.
QK_INLINE void transpose_square(const float* x, int64_t x_stride, float* y, int64_t y_stride) {
  Floats rows[kLanes], next[kLanes];
  QK_UNROLL
  for (int row = 0; row < kLanes; ++row) rows[row] = load(x + row * x_stride);
  QK_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    QK_UNROLL
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      next[pair] = evens(rows[2 * pair], rows[2 * pair + 1]);
      next[pair + kLanes / 2] = odds(rows[2 * pair], rows[2 * pair + 1]);
    }
    QK_UNROLL
    for (int row = 0; row < kLanes; ++row) rows[row] = next[row];
  }
  QK_UNROLL
  for (int row = 0; row < kLanes; ++row) store(y + row * y_stride, rows[row]);
}

// Rows and columns past the last whole square are covered by one more, which overlaps it.
void transpose(const float* x, int64_t x_stride, float* y, int64_t y_stride, int64_t rows, int64_t columns) {
  if (rows >= kLanes && columns >= kLanes) {
    for (int64_t across = 0; across < columns; across += kLanes) {
      for (int64_t down = 0; down < rows; down += kLanes) {
        const int64_t row = smaller(down, rows - kLanes), column = smaller(across, columns - kLanes);
        transpose_square(x + row * x_stride + column, x_stride, y + column * y_stride + row, y_stride);
      }
    }
  } else if (rows < columns) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) y[column * y_stride + row] = x[row * x_stride + column];
    }
  } else {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row) y[column * y_stride + row] = x[row * x_stride + column];
    }
  }
}

void join_runs(const float* x, int64_t stride, int64_t runs, int64_t count, float* y) {
  for (; runs > 0; --runs, y += count) {
    if (count < kLanes) {
      std::memcpy(y, x, size_t(count) * sizeof *x);
    } else {
      for (int64_t done = 0; done < count; done += kLanes) {
        const int64_t at = smaller(done, count - kLanes);
        store(y + at, load(x + at));
      }
    }
    if (runs > 1) x += stride;
  }
}

void interleave_taps(const Taps& given, float* group) {
  const Taps taps = given;
  for (int64_t tap = 0; tap < taps.count; ++tap, group += taps.channels * kGroupRows) {
    for (int row = 0; row < kGroupRows; ++row) {
      const float* x = taps.pixels[tap * kGroupRows + row];
      for (int64_t at = 0; at < taps.channels; at += kChunk) {
        QK_UNROLL
        for (int lane = 0; lane < kChunk; lane += kLanes) {
          store(group + at * kGroupRows + row * kChunk + lane, load(x + at + lane));
        }
      }
    }
  }
}

// Folds step(total, tap, channel, how many) over the taps, and hands each total to end(total, channel, how many).
// Four vectors at a time hide the latency of a step.
template <class Step, class End>
QK_INLINE void fold_taps(const Taps& given, Floats start, Step step, End end) {
  const Taps taps = given;
  int64_t at = 0;
  for (; at + 4 * kLanes <= taps.channels; at += 4 * kLanes) {
    Floats totals[4] = {start, start, start, start};
    for (int64_t tap = 0; tap < taps.count; ++tap) {
      QK_UNROLL
      for (int part = 0; part < 4; ++part) totals[part] = step(totals[part], tap, at + part * kLanes, kLanes);
    }
    QK_UNROLL
    for (int part = 0; part < 4; ++part) end(totals[part], at + part * kLanes, kLanes);
  }
  for (; at < taps.channels; at += kLanes) {
    Floats total = start;
    for (int64_t tap = 0; tap < taps.count; ++tap) total = step(total, tap, at, taps.channels - at);
    end(total, at, taps.channels - at);
  }
}

void largest_of_taps(const Taps& taps, float* out) {
  const auto step = [pixels = taps.pixels](Floats peak, int64_t tap, int64_t at, int64_t n) {
    const Floats x = load_some(pixels[tap] + at, n);
    // Each keeps a NaN in its second operand, and so does the union of their bits.
    const Ints a = as_ints(max(peak, x)), b = as_ints(max(x, peak));
    return as_floats(a ^ b ^ (a & b));
  };
  fold_taps(taps, -as_floats(splat(kInfinityBits)), step,
            [=](Floats peak, int64_t at, int64_t n) { store_some(out + at, peak, n); });
}

// The vector type has no bytes, so this loop is left to the compiler.
void largest_codes(const int8_t* const* pixels, int64_t count, int64_t channels, int8_t* __restrict out) {
  const auto reduce = [&]<int kWidth>(int64_t first) QK_LAMBDA {
    int8_t peaks[kWidth];
    std::memset(peaks, INT8_MIN, kWidth);
    for (int64_t tap = 0; tap < count; ++tap) {
      const int8_t* codes = pixels[tap] + first;
      QK_ROLLED
      for (int at = 0; at < kWidth; ++at) peaks[at] = codes[at] > peaks[at] ? codes[at] : peaks[at];
    }
    std::memcpy(out + first, peaks, kWidth);
  };
  int64_t first = 0;
  for (; first + kVectorBytes <= channels; first += kVectorBytes) reduce.template operator()<kVectorBytes>(first);
  for (; first < channels; ++first) reduce.template operator()<1>(first);
}

void average_of_taps(const Taps& taps, float divisor, float* out) {
  const auto step = [pixels = taps.pixels](Floats sum, int64_t tap, int64_t at, int64_t n) {
    return sum + load_some(pixels[tap] + at, n);
  };
  fold_taps(taps, splat(0.0f), step,
            [=](Floats sum, int64_t at, int64_t n) { store_some(out + at, sum / splat(divisor), n); });
}

// kColumns neighbours share each weight, and hide the latency of each other's sums.
template <int kColumns>
QK_INLINE void depthwise_columns(const Taps& taps, const DepthwiseSum& how, int64_t first, float* out) {
  for_vectors(taps.channels, [&](int64_t at, int64_t n) QK_LAMBDA {
    Floats sums[kColumns];
    for (Floats& sum : sums) sum = splat(0.0f);
    for (int64_t tap = 0; tap < taps.count; ++tap) {
      const Floats weight = load_some(how.weights[tap] + at, n);
      const float* pixel = taps.pixels[tap] + first * how.step + at;
      QK_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        sums[column] = fma(load_some(pixel + column * how.step, n), weight, sums[column]);
      }
    }
    const Floats gain = load_some(how.gains + at, n), bias = load_some(how.bias + at, n);
    QK_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const int64_t place = (first + column) * taps.channels + at;
      const Floats y = fma(sums[column] * splat(how.scale), gain, bias);
      store_some(out + place, how.residual ? y + load_some(how.residual + place, n) : y, n);
    }
  });
}

void depthwise_sum(const Taps& given_taps, const DepthwiseSum& given, float* out) {
  const Taps taps = given_taps;
  const DepthwiseSum how = given;
  int64_t column = 0;
  for (; column + 6 <= how.columns; column += 6) depthwise_columns<6>(taps, how, column, out);
  for (; column < how.columns; ++column) depthwise_columns<1>(taps, how, column, out);
}

void whole_steps(const float* x, float* y, int64_t count, float inverse, float least, float most) {
  for_vectors(count, [=](int64_t at, int64_t n) {
    const Floats value = load_some(x + at, n);
    const Floats steps = to_floats(to_ints(min(max(value * splat(inverse), splat(least)), splat(most))));
    store_some(y + at, fma(value, splat(0.0f), steps), n);
  });
}

// The vector type has no float64. These loops are left to the compiler, which needs to reorder no sum for them.
void channel_moments(const Centred& rows, const float* dy, double* __restrict sums) {
  const int64_t channels = rows.channels;
  const float *x = rows.x, *centres = rows.centres;
  for (int64_t row = 0; row < rows.rows; ++row, x += channels) {
    for (int64_t at = 0; at < channels; ++at) {
      const double offset = double(x[at]) - centres[at];
      sums[at] += offset;
      sums[channels + at] += offset * offset;
    }
    if (!dy) continue;
    for (int64_t at = 0; at < channels; ++at) {
      sums[2 * channels + at] += dy[at];
      sums[3 * channels + at] += dy[at] * (double(x[at]) - centres[at]);
    }
    dy += channels;
  }
}

void rescale_channels(const Centred& given, const float* gains, const float* shifts, const float* dy,
                      const float* dy_gains, float* y) {
  const Centred rows = given;
  for (int64_t first = 0; first < rows.rows * rows.channels; first += rows.channels) {
    for_vectors(rows.channels, [&](int64_t at, int64_t n) {
      const Floats offset = load_some(rows.x + first + at, n) - load_some(rows.centres + at, n);
      Floats value = fma(offset, load_some(gains + at, n), load_some(shifts + at, n));
      if (dy) value = fma(load_some(dy + first + at, n), load_some(dy_gains + at, n), value);
      store_some(y + first + at, value, n);
    });
  }
}

constexpr ImageKernels kImageKernels{
    transpose,       join_runs,     interleave_taps, largest_of_taps, largest_codes,
    average_of_taps, depthwise_sum, whole_steps,     channel_moments, rescale_channels,
};

}  // namespace
}  // namespace qk
