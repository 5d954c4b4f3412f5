#include "drivers/rows.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "drivers/sequences.h"
#include "isa/half.h"

namespace qk {
namespace {

// A task's share of values: a few microseconds of work.
constexpr int64_t kTaskValues = 8 << 10;

// Submits body(row) for each row of `y`.
template <class Body>
Tensor for_rows(const Engine& engine, const Tensor& y, int64_t width, Body body) {
  const int64_t rows = width ? y.size() / width : 0;
  engine.submit([=, kept = y](Pool& pool) {
    int64_t grain = kTaskValues / std::max<int64_t>(width, 1);
    // Tasks of one group each give a thread the rows that it has in a matmul.
    if (grain < 2 * kGroupRows && rows >= kGroupRows * pool.threads()) grain = kGroupRows;
    pool.run_ranges(rows, grain, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) body(row, kept.floats() + row * width);
    });
  });
  return y;
}

// Submits body(begin, count, out) over a result shaped like `x`.
template <class Body>
Tensor for_values(const Engine& engine, const Tensor& x, Body body) {
  const Tensor y = Tensor::empty(x.expect(Dtype::f32).shape);
  engine.submit([=](Pool& pool) {
    pool.run_ranges(y.size(), kTaskValues,
                    [&](int64_t begin, int64_t end) { body(begin, end - begin, y.floats() + begin); });
  });
  return y;
}

Tensor combine(const Engine& engine, const Tensor& a, const Tensor& b, decltype(FloatKernels::add) kernel) {
  b.expect(Dtype::f32, a.shape);
  return for_values(engine, a,
                    [=](int64_t at, int64_t count, float* y) { kernel(a.floats() + at, b.floats() + at, y, count); });
}

void dequantize_row(const Weights& embedding, int64_t row, float* out) {
  const int64_t width = embedding.width();
  const int8_t* codes = embedding.values.as<int8_t>() + row * width;
  for (int64_t start = 0, block = row * embedding.blocks(); start < width; start += embedding.block, ++block) {
    const Tensor& scales = embedding.scales;
    const float scale =
        scales.dtype == Dtype::f16 ? half_to_float(scales.as<uint16_t>()[block]) : scales.floats()[block];
    const int zero_point = embedding.zero_points ? embedding.zero_points->as<int8_t>()[block] : 0;
    for (int64_t at = start, end = std::min(width, start + embedding.block); at < end; ++at) {
      out[at] = float(codes[at] - zero_point) * scale;
      if (embedding.offsets) out[at] += embedding.offsets->floats()[block];
    }
  }
}

void read_row(const Weights& embedding, int64_t row, float* out) {
  const int64_t width = embedding.width();
  if (embedding.quantized()) return dequantize_row(embedding, row, out);
  if (embedding.storage == Storage::f32) {
    std::copy_n(embedding.values.floats() + row * width, width, out);
    return;
  }
  const uint16_t* halves = embedding.values.as<uint16_t>() + row * width;
  if (embedding.storage == Storage::f16) {
    std::transform(halves, halves + width, out, half_to_float);
  } else {
    std::transform(halves, halves + width, out, [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
  }
}

void pool_rows(const float* x, int64_t rows, int64_t width, TokenPooling mode, float* out) {
  using enum TokenPooling;
  if (mode == first || mode == last || mode == max) {
    std::copy_n(x + (mode == last ? rows - 1 : 0) * width, width, out);
    for (int64_t row = 1; mode == max && row < rows; ++row) {
      std::transform(out, out + width, x + row * width, out, [](float a, float b) { return b > a || b != b ? b : a; });
    }
    return;
  }
  std::vector<double> sums(width);
  double total = 0;
  for (int64_t row = 0; row < rows; ++row, x += width) {
    const double weight = mode == weighted_mean ? double(row + 1) : 1;
    total += weight;
    for (int64_t at = 0; at < width; ++at) sums[at] += weight * x[at];
  }
  if (mode == mean_sqrt_len) total = std::sqrt(total);
  for (int64_t at = 0; at < width; ++at) out[at] = float(sums[at] / total);
}

}  // namespace

void Norm::check_width(int64_t width) const {
  require(width > 0, "A norm needs at least one channel.");
  for (const OptionalTensor* vector : {&weight, &bias}) {
    if (!*vector) continue;
    const int64_t size = (*vector)->expect_rank(Dtype::f32, 1).shape[0];
    require(size == width, "This norm takes ", size, " channels, not ", width, ".");
  }
}

Embedding::Embedding(Weights weights, std::vector<Transform> transforms)
    : weights(std::move(weights)), transforms(std::move(transforms)) {
  for (const Transform& transform : this->transforms) transform.check_width(this->weights.width());
}

Tensor norm(const Engine& engine, const Tensor& x, const Norm& layer) {
  const int64_t width = x.expect(Dtype::f32).rank() ? x.shape.back() : 0;
  layer.check_width(width);
  return for_rows(engine, Tensor::empty(x.shape), width,
                  [=, kernel = engine.kernels().floats->norm](int64_t row, float* y) {
                    kernel(layer.view(), x.floats() + row * width, y, width);
                  });
}

Tensor embed(const Engine& engine, const Tensor& ids, const Embedding& embedding) {
  const int64_t count = ids.expect_rank(Dtype::i32, 1).shape[0], width = embedding.weights.width();
  return for_rows(
      engine, Tensor::empty({count, width}), width, [=, kernels = engine.kernels().floats](int64_t row, float* y) {
        read_row(embedding.weights, checked_index(ids.ints()[row], embedding.weights.rows(), "Token id"), y);
        // A Hadamard rotation is its own inverse, and SmoothQuant is undone by its multipliers.
        for (auto undo = embedding.transforms.rbegin(); undo != embedding.transforms.rend(); ++undo)
          transform(*kernels, {&*undo, 1}, y, y, width);
      });
}

Tensor activate(const Engine& engine, const Tensor& x, Activation activation) {
  return for_values(engine, x, [=, kernel = engine.kernels().floats->activate](int64_t at, int64_t count, float* y) {
    kernel(x.floats() + at, y, count, activation);
  });
}

Tensor add(const Engine& engine, const Tensor& a, const Tensor& b) {
  return combine(engine, a, b, engine.kernels().floats->add);
}

Tensor multiply(const Engine& engine, const Tensor& a, const Tensor& b) {
  return combine(engine, a, b, engine.kernels().floats->multiply);
}

Tensor scale(const Engine& engine, const Tensor& x, float factor) {
  return for_values(engine, x, [=](int64_t at, int64_t count, float* y) {
    std::transform(x.floats() + at, x.floats() + at + count, y, [factor](float value) { return value * factor; });
  });
}

Tensor concat(const Engine& engine, const std::vector<Tensor>& parts) {
  require(!parts.empty(), "There is nothing to join.");
  const int64_t rows = parts[0].expect_rank(Dtype::f32, 2).shape[0];
  int64_t width = 0;
  for (const Tensor& part : parts) {
    part.expect(Dtype::f32, {rows, part.expect_rank(Dtype::f32, 2).shape[1]});
    width = checked_product({width + checked_product({part.shape[1]})});
  }
  return for_rows(engine, Tensor::empty({rows, width}), width, [=](int64_t row, float* y) {
    for (const Tensor& part : parts) y = std::copy_n(part.floats() + row * part.shape[1], part.shape[1], y);
  });
}

Tensor take_rows(const Engine& engine, const Tensor& x, const Tensor& rows) {
  require(x.rank() > 0 && item_bytes(x.dtype) == 4, "Rows are taken from a float32 or int32 tensor with an axis.");
  Shape shape = x.shape;
  shape[0] = rows.expect_rank(Dtype::i32, 1).shape[0];
  const Tensor y = Tensor::empty(shape, x.dtype);
  const int64_t width = shape[0] ? y.size() / shape[0] : 0;
  return for_rows(engine, y, width, [=](int64_t row, float* out) {
    std::memcpy(out, x.floats() + checked_index(rows.ints()[row], x.shape[0], "Row") * width, width * sizeof *out);
  });
}

Tensor sum_rows(const Engine& engine, const Tensor& x, const Tensor& rows, const Tensor& weights) {
  const int64_t width = x.expect_rank(Dtype::f32, 2).shape[1], terms = rows.expect_rank(Dtype::i32, 2).shape[1];
  weights.expect(Dtype::f32, rows.shape);
  return for_rows(engine, Tensor::empty({rows.shape[0], width}), width, [=](int64_t row, float* y) {
    std::fill_n(y, width, 0.0f);
    for (int64_t term = row * terms; term < (row + 1) * terms; ++term) {
      const float* from = x.floats() + checked_index(rows.ints()[term], x.shape[0], "Row") * width;
      const float weight = weights.floats()[term];
      for (int64_t at = 0, end = width; at < end; ++at) y[at] += weight * from[at];
    }
  });
}

Tensor prepend_row(const Engine& engine, const Tensor& x, const Tensor& row) {
  require(x.expect(Dtype::f32).rank() >= 2, "A row goes before samples of rows, not shape ", x.shape, ".");
  const int64_t width = row.expect(Dtype::f32, {x.shape.back()}).shape[0];
  int64_t own = 1;
  for (int64_t axis = 1; axis + 1 < x.rank(); ++axis) own = checked_product({own, x.shape[axis]});
  return for_rows(engine, Tensor::empty({checked_product({x.shape[0], own + 1}), width}), width,
                  [=](int64_t at, float* y) {
                    const int64_t sample = at / (own + 1);
                    std::copy_n(at % (own + 1) ? x.floats() + (at - sample - 1) * width : row.floats(), width, y);
                  });
}

Tensor pool_tokens(const Engine& engine, const Tensor& x, const Tensor& offsets, TokenPooling mode) {
  const int64_t width = x.expect_rank(Dtype::f32, 2).shape[1];
  const Tensor y = Tensor::empty({offsets.expect_rank(Dtype::i32, 1).shape[0] - 1, width});
  engine.submit([=](Pool& pool) {
    const std::vector<int64_t> starts = read_offsets(offsets, x.shape[0]);
    pool.run(y.shape[0], [&](int64_t index) {
      pool_rows(x.floats() + starts[index] * width, starts[index + 1] - starts[index], width, mode,
                y.floats() + index * width);
    });
  });
  return y;
}

}  // namespace qk
