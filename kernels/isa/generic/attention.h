// Attention: RoPE, the KV cache, and an online softmax over slabs of keys.
#pragma once

#include <numbers>

#include "isa/attention_table.h"
#include "isa/generic/float_tiles.h"
#include "isa/generic/image_kernels.h"
#include "isa/generic/transpose.h"

namespace qk {
namespace {

constexpr int kTileFloats = kGroupRows * kPanelWidth;
// It cancels in the result. Without it, tiny weights times values are denormal, which Intel's cores are slow on.
constexpr float kWeightGain = 0x1p24f;

// The library's sine and cosine would take a tenth of a prompt's time; this loop vectorizes. It takes the Taylor series
// of half the angle, which is within 1e-9 up to a quarter turn.
void rope_cos_sin(int64_t position, const float* frequencies, int64_t count, double gain, float* cos_sin) {
  constexpr double kRounder = 0x1.8p52;
  for (int64_t index = 0; index < count; ++index) {
    const double circles = double(float(position) * frequencies[index]) * (std::numbers::inv_pi / 2);
    const double half = (circles - ((circles + kRounder) - kRounder)) * std::numbers::pi, square = half * half;
    double sine = 1, cosine = 1;
    QK_UNROLL
    for (int order = 14; order > 0; order -= 2) {
      sine = 1 - sine * square * (1.0 / (order * (order + 1)));
      cosine = 1 - cosine * square * (1.0 / (order * (order - 1)));
    }
    sine *= half;
    cos_sin[index] = float((1 - 2 * sine * sine) * gain);
    cos_sin[count + index] = float(2 * sine * cosine * gain);
  }
}

void apply_rope(const float* cos_sin, int64_t count, const float* x, float* y, int64_t head_dim) {
  for_vectors(count, [=](int64_t at, int64_t n) {
    const Floats first = load_some(x + at, n), second = load_some(x + count + at, n);
    const Floats cosine = load_some(cos_sin + at, n), sine = load_some(cos_sin + count + at, n);
    store_some(y + at, first * cosine - second * sine, n);
    store_some(y + count + at, second * cosine + first * sine, n);
  });
  if (x != y && head_dim > 2 * count) std::memcpy(y + 2 * count, x + 2 * count, 4 * size_t(head_dim - 2 * count));
}

void remember(const History& past, const NewKeys& fresh) {
  const int64_t dim = past.head_dim, lane = fresh.first % kPanelWidth;
  float* panel = past.keys + (fresh.first - lane) * dim;
  if (lane == 0) {
    const void* rows[kPanelWidth] = {};
    for (int key = 0; key < fresh.count; ++key) rows[key] = fresh.keys + key * fresh.key_stride;
    transpose(rows, dim, panel);
  }
  for (int key = 0; key < fresh.count; ++key) {
    const float *keys = fresh.keys + key * fresh.key_stride, *values = fresh.values + key * fresh.value_stride;
    for (int64_t at = 0; lane && at < dim; ++at) panel[at * kPanelWidth + lane + key] = keys[at];
    float* row = past.values + (fresh.first + key) * kPanelWidth;
    for (int64_t at = 0; at < dim; at += kPanelWidth, row += past.room * kPanelWidth) {
      store(row, load_some(values + at, dim - at));
      store(row + kLanes, at + kLanes < dim ? load_some(values + at + kLanes, dim - at - kLanes) : splat(0.0f));
    }
  }
}

// Where an input of a row lies in a group of floats.
QK_INLINE size_t group_place(int row, size_t input) {
  return (input / kChunk * kGroupRows + row) * kChunk + input % kChunk;
}

void set_query(const QueryGroup& group, int row, const float* query, int64_t head_dim, float gain) {
  float* queries = group.queries;
  for_vectors(head_dim, [=](int64_t at, int64_t n) {
    store(queries + group_place(row, at), load_some(query + at, n) * splat(gain));
  });
}

void matmul(const float* group, const float* panel, int64_t depth, int rows, bool accumulate, float* sums,
            Scattered* prefetches) {
  Tile tile{};
  tile.inputs = reinterpret_cast<const uint8_t*>(group);
  tile.weights = reinterpret_cast<const uint8_t*>(panel);
  tile.sums = sums;
  tile.blocks = 1;
  tile.span = depth;
  tile.accumulate = accumulate;
  tile.scattered = prefetches;
  tile_kernel<FloatTiles<Storage::f32>>(tile, rows);
}

// A group's scores for the keys from `begin` to `end`, which bound whole panels, as [key panel][12][width].
struct Scores {
  QK_INLINE float* at(int row, int64_t key) const {
    const size_t index = size_t(key - begin);
    return values + (index / kPanelWidth * kGroupRows + row) * kPanelWidth + index % kPanelWidth;
  }

  float* values;
  int64_t begin, end;
};

void soft_cap(const QueryGroup& group, const Scores& scores) {
  const Floats cap = splat(group.softcap), inverse = splat(1 / group.softcap);
  for (int row = 0; row < group.rows; ++row) {
    for (int64_t key = scores.begin; key < scores.end; key += kLanes) {
      float* at = scores.at(row, key);
      store(at, activated<Activation::tanh>(load(at) * inverse) * cap);
    }
  }
}

void add_relative_bias(const QueryGroup& group, const Scores& scores) {
  const int64_t max_distance = group.max_distance;
  for (int row = 0; row < group.rows; ++row) {
    const float* bias = group.bias[row];
    for (int64_t key = scores.begin; key < scores.end; key += kLanes) {
      const int64_t distance = key - group.own[row];
      const bool inside = -max_distance <= distance && distance + kLanes - 1 <= max_distance;
      float lanes[kLanes];
      for (int lane = 0; !inside && lane < kLanes; ++lane)
        lanes[lane] = bias[larger(-max_distance, smaller(distance + lane, max_distance))];
      float* at = scores.at(row, key);
      store(at, fma(load(inside ? bias + distance : lanes), splat(std::numbers::log2e_v<float>), load(at)));
    }
  }
}

void hide_unseen(const QueryGroup& group, const Scores& scores) {
  static constexpr float kCounting[kMostLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Floats lanes = load(kCounting), hidden = as_floats(splat(kInfinityBits | kSignBit));
  for (int row = 0; row < group.rows; ++row) {
    const int64_t first = group.first_seen[row], end = group.end_seen[row];
    for (int64_t key = scores.begin; key < smaller(first, scores.end); key += kLanes) {
      float* at = scores.at(row, key);
      store(at, if_less(lanes, splat(float(first - key)), hidden, load(at)));
    }
    for (int64_t key = larger(scores.begin, end / kLanes * kLanes); key < scores.end; key += kLanes) {
      float* at = scores.at(row, key);
      store(at, if_less(lanes, splat(float(end - key)), load(at), hidden));
    }
  }
}

// Writes the scores' softmax weights as a group of floats, and rescales the earlier sums to the new maxima.
void weigh(QueryGroup& group, const Scores scores, int64_t head_dim, float* weights) {
  const int rows = group.rows;
  const bool started = group.started;
  float decay[kMostLanes] = {};
  for (int row = 0; row < rows; ++row) {
    const float before = started ? group.peaks[row] : -FLT_MAX;
    Floats left = splat(before), right = left;
    const float* at = scores.at(row, scores.begin);
    for (int64_t key = scores.begin; key < scores.end; key += kPanelWidth, at += kTileFloats) {
      left = max(load(at), left);
      right = max(load(at + kLanes), right);
    }
    group.peaks[row] = max_of(max(left, right));
    decay[row] = before - group.peaks[row];
  }
  for (int row = 0; started && row < rows; row += kLanes) store(decay + row, bounded_exp2(load(decay + row)));
  for (int row = 0; row < rows; ++row) {
    const Floats peak = splat(group.peaks[row]), factor = splat(decay[row]);
    Floats total = started ? load(group.totals + row * kLanes) * factor : splat(0.0f);
    const float* at = scores.at(row, scores.begin);
    for (size_t key = 0; key < size_t(scores.end - scores.begin); key += kPanelWidth, at += kTileFloats) {
      const Floats left = bounded_exp2(load(at) - peak, kWeightGain);
      const Floats right = bounded_exp2(load(at + kLanes) - peak, kWeightGain);
      store(weights + group_place(row, key), left);
      store(weights + group_place(row, key + kLanes), right);
      total = total + (left + right);
    }
    store(group.totals + row * kLanes, total);
    float* outputs = group.outputs + row * kPanelWidth;
    for (int64_t dim = 0; started && dim < head_dim; dim += kPanelWidth, outputs += kTileFloats) {
      store(outputs, load(outputs) * factor);
      store(outputs + kLanes, load(outputs + kLanes) * factor);
    }
  }
}

void advance(QueryGroup& group, const History& past, int64_t slab, float* scratch, Scattered (&prefetches)[2]) {
  const int64_t begin = larger(slab, group.first_seen[0] / kPanelWidth * kPanelWidth);
  const int64_t end = smaller(slab + kKeySlab, group.end_seen[group.rows - 1]), dim = past.head_dim;
  if (begin >= end) return;
  const Scores scores{scratch, begin, (end + kPanelWidth - 1) / kPanelWidth * kPanelWidth};
  float* weights = scratch + kGroupRows * kKeySlab;
  for (int64_t key = begin; key < end; key += kPanelWidth) {
    matmul(group.queries, past.keys + key * dim, dim, group.rows, false, scores.at(0, key), &prefetches[0]);
  }
  if (group.softcap > 0) soft_cap(group, scores);
  if (group.max_distance >= 0) add_relative_bias(group, scores);
  hide_unseen(group, scores);
  weigh(group, scores, dim, weights);
  for (int64_t at = 0; at < dim; at += kPanelWidth) {
    const float* values = past.values + at * past.room + begin * kPanelWidth;
    matmul(weights, values, end - begin, group.rows, group.started, group.outputs + at * kGroupRows, &prefetches[1]);
  }
  group.started = true;
}

void attention_result(const QueryGroup& group, int row, int64_t head_dim, float sink_weight, float* out) {
  const Floats inverse = splat(1 / (sum_of(load(group.totals + row * kLanes)) + sink_weight * kWeightGain));
  const Scores sums{group.outputs, 0, head_dim};
  for_vectors(head_dim, [&](int64_t at, int64_t n) { store_some(out + at, load(sums.at(row, at)) * inverse, n); });
}

void attend_over_rows(const QueryOverRows& given) {
  constexpr int kAhead = 3 << 10;  // bytes: memory's latency times the bandwidth of one core
  const QueryOverRows task = given;
  const int64_t dim = task.head_dim, count = task.count;
  const float *keys = task.keys, *values = task.values;
  for (int64_t key = 0; key < count; ++key) {
    for (int64_t head = 0; head < task.heads; ++head, keys += dim) {
      Floats sum = splat(0.0f);
      for_vectors(dim, [&](int64_t at, int64_t n) {
        fetch_line(reinterpret_cast<std::uintptr_t>(keys + at) + kAhead);
        fetch_line(reinterpret_cast<std::uintptr_t>(values + (keys - task.keys) + at));
        sum = fma(load_some(task.queries + head * dim + at, n), load_some(keys + at, n), sum);
      });
      task.scratch[head * count + key] = sum_of(sum) * task.scale;
    }
  }
  for (int64_t head = 0; head < task.heads; ++head) {
    float *weights = task.scratch + head * count, *sums = task.sums + head * (dim + 2);
    Floats peaks = splat(-FLT_MAX), total = splat(0.0f);
    for_vectors(count, [&](int64_t at, int64_t n) { peaks = max(peaks, load_some(weights + at, n, -FLT_MAX)); });
    const float peak = sums[dim] = max_of(peaks);
    for_vectors(count, [&](int64_t at, int64_t n) {
      const Floats weight = bounded_exp(load_some(weights + at, n, -FLT_MAX) - splat(peak)) * splat(kWeightGain);
      store_some(weights + at, weight, n);
      total = total + weight;
    });
    sums[dim + 1] = sum_of(total);
    const Taps rows{nullptr, count, dim};
    const auto step = [&, own = values + head * dim](Floats sum, int64_t key, int64_t at, int64_t n) {
      return fma(splat(weights[key]), load_some(own + key * task.heads * dim + at, n), sum);
    };
    fold_taps(rows, splat(0.0f), step, [&](Floats sum, int64_t at, int64_t n) { store_some(sums + at, sum, n); });
  }
}

constexpr AttentionKernels kAttentionKernels{rope_cos_sin, apply_rope,       remember,        set_query,
                                             advance,      attention_result, attend_over_rows};

}  // namespace
}  // namespace qk
