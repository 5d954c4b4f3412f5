#include "drivers/linear.h"

#include <algorithm>

#include "drivers/sequences.h"

namespace qk {
namespace {

// The last task of a thread is then short enough that the others hardly wait for it.
constexpr int64_t kTasksPerThread = 16, kGroupedTasksPerThread = 4;
// Under this many bytes of weights times groups, a task is not worth handing out.
constexpr int64_t kLeastTaskBytes = 16 << 10;
constexpr int64_t kMostTaskPanels = 16;
// Shorter runs of weights are read before the prefetcher is up to speed.
constexpr int64_t kStreamTaskBytes = 512 << 10;
// Up to this many values are quantized faster than they could be handed to another thread.
constexpr int64_t kLeastFillValues = 4 << 10;

// `begin` is the first row of a group, and source(row) gives a row's floats.
template <class Source>
void fill_rows(const Matrix& matrix, int64_t begin, int64_t end, uint8_t* groups, const Source& source) {
  for (; begin < end; begin += kGroupRows) {
    uint8_t* group = groups + begin / kGroupRows * matrix.group_bytes();
    const int rows = int(std::min<int64_t>(kGroupRows, end - begin));
    for (int row = 0; row < rows; ++row) matrix.fill_row(source(begin + row), group, row);
    matrix.close_group(group, rows);
  }
}

void fill_groups(Pool& pool, const Matrix& matrix, const float* x, int64_t rows, uint8_t* groups) {
  const int64_t width = matrix.inputs();
  pool.run_ranges(rows, round_up(ceil_div(kLeastFillValues, width), kGroupRows), [&](int64_t begin, int64_t end) {
    fill_rows(matrix, begin, end, groups, [=](int64_t row) { return x + row * width; });
  });
}

// With few rows, a task is a long run of panels, whose reading is all that counts.
void stream_panels(Pool& pool, const Matrix& matrix, const uint8_t* group, int64_t rows, const Destination& whole) {
  const int64_t panels = matrix.panels(), bytes = panels * matrix.panel_bytes(), threads = pool.threads();
  const int64_t wanted = threads * std::clamp<int64_t>(bytes / (threads * kStreamTaskBytes), 1, kTasksPerThread);
  const int64_t tasks = std::min({wanted, ceil_div(bytes, kLeastTaskBytes), panels});
  const bool in_sets = !matrix.takes_any_streams(rows) && panels >= 4 * tasks * matrix.streams(rows);
  const int64_t unit = in_sets ? matrix.streams(rows) : 1;
  const auto border = [&](int64_t task) { return std::min(panels, ceil_div(panels, unit) * task / tasks * unit); };
  pool.run(tasks, [&](int64_t task) { matrix.multiply(group, rows, border(task), border(task + 1), whole); });
}

// Bands fit the cache. Where there are several, each belongs to one thread or to one team of them, since rows pass
// slowly from core to core.
int64_t band_count(const Matrix& matrix, int64_t groups, int64_t threads) {
  const int64_t bands = ceil_div(groups, matrix.cached_groups());
  for (int64_t teams = std::min(threads, groups / kLeastBandGroups); bands > 1 && teams > 1; --teams) {
    if (threads % teams == 0 && round_up(bands, teams) * kLeastBandGroups <= groups) return round_up(bands, teams);
  }
  return bands;
}

// Some rows of one layer of a grouped matmul, few enough for the cache.
struct Band {
  const Matrix* matrix;
  int64_t first_row, rows;
};

std::vector<Band> split_into_bands(const std::vector<SharedMatrix>& layers, const std::vector<int64_t>& offsets) {
  std::vector<Band> bands;
  for (size_t index = 0; index < layers.size(); ++index) {
    const Matrix* matrix = layers[index].matrix.get();
    const int64_t end = offsets[index + 1], groups = ceil_div(end - offsets[index], kGroupRows);
    if (groups == 0) continue;
    const int64_t step = ceil_div(groups, ceil_div(groups, matrix->cached_groups())) * kGroupRows;
    for (int64_t row = offsets[index]; row < end; row += step)
      bands.push_back({matrix, row, std::min(step, end - row)});
  }
  return bands;
}

}  // namespace

// A task is a band of rows times a run of panels. Bands come first, so a thread mostly reads rows that it quantized.
void multiply_groups(Pool& pool, const Matrix& matrix, const uint8_t* groups, int64_t rows, const Destination& whole) {
  const int64_t count = ceil_div(rows, kGroupRows), panels = matrix.panels();
  const int64_t bands = band_count(matrix, count, pool.threads());
  const int64_t least = ceil_div(kLeastTaskBytes, matrix.panel_bytes() * (count / bands));
  const int64_t task_panels =
      std::max(least, std::min(bands * panels / (kTasksPerThread * pool.threads()), kMostTaskPanels));
  const int64_t runs = ceil_div(panels, task_panels);
  pool.run(bands * runs, [&](int64_t task) {
    const int64_t band = task / runs, run = task % runs;
    const int64_t first_group = ceil_div(band * count, bands), first_row = first_group * kGroupRows;
    const int64_t end_row = std::min(rows, ceil_div((band + 1) * count, bands) * kGroupRows);
    matrix.multiply(groups + first_group * matrix.group_bytes(), end_row - first_row, run * panels / runs,
                    (run + 1) * panels / runs, whole.from(first_row * whole.stride));
  });
}

Tensor linear(const Engine& engine, const Tensor& x, const SharedMatrix& layer, Activation activation,
              const OptionalTensor& residual) {
  const std::shared_ptr<const Matrix> matrix = layer.matrix;
  const int64_t rows = x.expect_rows(matrix->inputs()).shape[0];
  require(!residual || !matrix->gated(), "A gated layer takes no residual.");
  if (residual) residual->expect(Dtype::f32, {rows, matrix->outputs()});
  const Tensor y = Tensor::empty({rows, matrix->outputs()});
  if (rows == 0) return y;
  engine.submit([=](Pool& pool) {
    const Buffer groups = transient_buffer(checked_product({ceil_div(rows, kGroupRows), matrix->group_bytes()}));
    fill_groups(pool, *matrix, x.floats(), rows, groups.get());
    const Destination whole{y.floats(), floats_or_null(residual), y.shape[1], activation};
    (rows <= kFewRows ? stream_panels : multiply_groups)(pool, *matrix, groups.get(), rows, whole);
  });
  return y;
}

// A task quantizes a band's rows, which then stay in its core's cache. Where bands are few, several tasks share one.
void multiply_grouped(Pool& pool, const std::vector<SharedMatrix>& layers, const std::vector<int64_t>& offsets,
                      const float* x, const std::vector<int64_t>& sources, Activation activation, float* y) {
  const int64_t inputs = layers[0].matrix->inputs(), outputs = layers[0].matrix->outputs();
  const std::vector<Band> bands = split_into_bands(layers, offsets);
  const int64_t runs = ceil_div(kGroupedTasksPerThread * pool.threads(), int64_t(bands.size()));
  pool.run(int64_t(bands.size()) * runs, [&](int64_t task) {
    thread_local Scratch room;
    const auto& [matrix, first_row, count] = bands[task / runs];
    const int64_t first = task % runs * matrix->panels() / runs, end = (task % runs + 1) * matrix->panels() / runs;
    if (first == end) return;
    uint8_t* groups = room.get<uint8_t>(ceil_div(count, kGroupRows) * matrix->group_bytes());
    const int64_t* own = &sources[first_row];
    fill_rows(*matrix, 0, count, groups, [=](int64_t row) { return x + own[row] * inputs; });
    matrix->multiply(groups, count, first, end, {y + first_row * outputs, nullptr, outputs, activation});
  });
}

const Matrix& check_alike(const std::vector<SharedMatrix>& layers) {
  require(!layers.empty(), "A grouped matmul needs a layer.");
  const Matrix& first = *layers[0].matrix;
  for (const SharedMatrix& layer : layers) {
    require(layer.matrix->inputs() == first.inputs() && layer.matrix->outputs() == first.outputs(),
            "The layers differ in shape.");
  }
  return first;
}

Tensor grouped_linear(const Engine& engine, const Tensor& x, const std::vector<SharedMatrix>& layers,
                      const Tensor& offsets, const Tensor& rows, Activation activation) {
  const Matrix& first = check_alike(layers);
  x.expect_rows(first.inputs());
  offsets.expect(Dtype::i32, {int64_t(layers.size()) + 1});
  const Tensor y = Tensor::empty({rows.expect_rank(Dtype::i32, 1).shape[0], first.outputs()});
  engine.submit([=](Pool& pool) {
    const std::vector<int64_t> starts = read_offsets(offsets, y.shape[0]),
                               sources(rows.ints(), rows.ints() + rows.size());
    for (const int64_t row : sources) checked_index(row, x.shape[0], "Row");
    multiply_grouped(pool, layers, starts, x.floats(), sources, activation, y.floats());
  });
  return y;
}

}  // namespace qk
