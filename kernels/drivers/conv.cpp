#include "drivers/conv.h"

#include "drivers/linear.h"

namespace qk {
namespace {

// A step gathers a group of rows for each so many bytes of weights: the fewer those, the nearer the rows should stay.
constexpr int64_t kWeightBytesPerGroup = 64 << 10;

// Calls multiply(destination) for the pixels from `begin` on, and then updates the output ranges if they are wanted.
template <class Multiply>
void ranged(ImageRanges* ranges, Destination destination, int64_t begin, int64_t rows, const Multiply& multiply) {
  if (!ranges) return multiply(destination);
  thread_local Scratch scratch;
  const int64_t floats = ceil_div(rows, kGroupRows) * kExtremeFloats, stride = destination.stride;
  destination.extremes = scratch.get<float>(floats);
  std::fill_n(destination.extremes, floats, 0.0f);
  multiply(destination);
  for (int64_t row = 0; row < rows; row += kGroupRows) {
    ranges->include((begin + row) * stride, (begin + std::min<int64_t>(rows, row + kGroupRows)) * stride,
                    {destination.extremes + row / kGroupRows * kExtremeFloats, kExtremeFloats});
  }
}

// Rows from `begin` up to `end`, a group at a time, for a single matrix that stays in the cache.
void multiply_in_order(const Matrix& matrix, const Sweep& sweep, const Patches& patches, int64_t begin, int64_t end,
                       const Destination& whole, ImageRanges* ranges) {
  thread_local Scratch scratch;
  uint8_t* group = scratch.get<uint8_t>(matrix.group_bytes());
  for (Place place = sweep.place(begin); begin < end; begin += kGroupRows) {
    const int64_t rows = std::min<int64_t>(kGroupRows, end - begin), next = begin + rows;
    patches.fill(place, int(rows), 0, group);
    place = sweep.place(next);
    const int64_t later_rows = std::min<int64_t>(kGroupRows, sweep.output_pixels() - next);
    const int64_t values = later_rows * whole.stride;
    const Destination later = whole.from(next * whole.stride);
    const Stretch upcoming[] = {patches.source(place, later_rows), later.added(values), later.written(values)};
    ranged(ranges, whole.from(begin * whole.stride), begin, rows,
           [&](const Destination& to) { matrix.multiply_cached(group, int(rows), to, upcoming); });
  }
}

// With too few rows for each thread to have bands of its own, all gather them first, and then share out the panels.
void multiply_together(Pool& pool, const Matrix& matrix, const Sweep& sweep, const Patches& patches,
                       const Destination& whole) {
  const int64_t pixels = sweep.output_pixels();
  const Buffer groups = transient_buffer(checked_product({ceil_div(pixels, kGroupRows), matrix.group_bytes()}));
  pool.run_ranges(pixels, kGroupRows, [&](int64_t begin, int64_t end) {
    patches.fill(sweep.place(begin), int(end - begin), 0, groups.get() + begin / kGroupRows * matrix.group_bytes());
  });
  multiply_groups(pool, matrix, groups.get(), pixels, whole);
}

bool alike(const Weights& a, const Weights& b) {
  return a.values.shape == b.values.shape && a.storage == b.storage && a.block == b.block &&
         a.scales.dtype == b.scales.dtype && a.zero_points.has_value() == b.zero_points.has_value();
}

StaticScale static_scale(const std::optional<InputPlan>& plan) {
  if (!plan) return {};
  require(plan->scale && -128 <= plan->zero_point && plan->zero_point <= 127, "Int8 images need a static scale.");
  const int32_t zero = plan->zero_point;
  return {*plan->scale, inverse_of(*plan->scale), float((plan->affine ? -128 : -127) - zero), float(127 - zero), zero};
}

}  // namespace

Conv::Conv(const Engine& engine, const std::vector<Weights>& weights, const std::vector<OptionalTensor>& biases,
           InputPlan plan, const Window& window, int64_t channels, bool blocked)
    : parts_(std::make_shared<std::vector<Matrix>>()), plan_(plan), window_(window), channels_(channels) {
  require(!weights.empty() && weights.size() == biases.size(),
          "A convolution needs weights and a bias for each group.");
  const Weights& first = weights[0];
  const bool contiguous = first.blocks() == 1 || (first.block % kChunk == 0 && first.width() % first.block == 0);
  layout_ = {first.width() / window.taps(), contiguous, plan.quantized && !blocked};
  const bool blocks_fit = layout_.per_image ? first.blocks() == 1 && layout_.channels == channels
                                            : !plan.quantized || layout_.channels % first.block == 0;
  require(first.width() % window.taps() == 0 && 0 < channels && channels <= layout_.channels && blocks_fit,
          "Weights of shape ", first.values.shape, " do not fit their window and ", channels, " channels.");
  require(!blocked || !plan.quantized || !plan.affine, "Affine activations need weights with one scale per channel.");
  for (const Transform& transform : plan.transforms) transform.check_width(channels * int64_t(weights.size()));
  plan.transforms.clear();
  parts_->reserve(weights.size());
  for (size_t part = 0; part < weights.size(); ++part) {
    require(alike(weights[part], first), "The groups of a convolution must have weights of one kind.");
    parts_->emplace_back(engine, weights[part], biases[part], plan, false);
  }
}

// A task gathers a band of rows for itself, so panels are shared out only where there are too few bands.
void Conv::multiply(Pool& pool, const Sweep& sweep, const Patches& patches, const Destination& whole,
                    ImageRanges* ranges) const {
  const Matrix& first = parts_->front();
  const int64_t pixels = sweep.output_pixels(), count = ceil_div(pixels, kGroupRows), parts = int64_t(parts_->size());
  if (parts == 1 && pool.threads() > 1 && !first.stays_cached() && count < first.cached_groups() * pool.threads()) {
    multiply_together(pool, first, sweep, patches, whole);
    if (ranges) ranges->include_all(pool);
    return;
  }
  int64_t bands = ceil_div(count, first.cached_groups());
  if (round_up(bands, pool.threads()) * kLeastBandGroups <= count) bands = round_up(bands, pool.threads());
  const int64_t panels = first.panels(), runs = std::min(ceil_div(pool.threads(), bands * parts), panels);
  const int64_t step = ceil_div(panels * first.panel_bytes(), kWeightBytesPerGroup) * kGroupRows;
  const bool whole_rows = parts * runs == 1;
  pool.run(parts * bands * runs, [&](int64_t task) {
    const int64_t part = task / (bands * runs), band = task / runs % bands, run = task % runs;
    const int64_t end = std::min(pixels, (band + 1) * count / bands * kGroupRows);
    int64_t begin = band * count / bands * kGroupRows;
    if (whole_rows && first.stays_cached()) return multiply_in_order(first, sweep, patches, begin, end, whole, ranges);
    thread_local Scratch scratch;
    uint8_t* groups = scratch.get<uint8_t>(ceil_div(std::min(step, end - begin), kGroupRows) * first.group_bytes());
    for (; begin < end; begin += step) {
      const int64_t rows = std::min(step, end - begin), at = begin * whole.stride + part * first.outputs();
      for (int64_t row = 0; row < rows; row += kGroupRows) {
        patches.fill(sweep.place(begin + row), int(std::min<int64_t>(kGroupRows, rows - row)), part,
                     groups + row / kGroupRows * first.group_bytes());
      }
      ranged(whole_rows ? ranges : nullptr, whole.from(at), begin, rows, [&](const Destination& to) {
        (*parts_)[part].multiply(groups, rows, run * panels / runs, (run + 1) * panels / runs, to);
      });
    }
  });
  if (ranges && !whole_rows) ranges->include_all(pool);
}

bool Conv::takes_int8() const {
  const IntegerKernels* integers = parts_->front().integers();
  const bool whole_chunks = layout_.per_image && layout_.channels % kChunk == 0;
  return integers && integers->gather_codes && whole_chunks && plan_.scale && plan_.transforms.empty();
}

bool Conv::has_int8_epilogue(Activation activation) const {
  const Matrix& first = parts_->front();
  return (activation == Activation::none || activation == Activation::relu) &&
         first.outputs() % first.panel_width() == 0;
}

void Conv::compute(Pool& pool, const Tensor& x, const OptionalTensor& x_ranges, const Destination& whole,
                   ImageRanges* ranges) const {
  const Matrix& first = parts_->front();
  const Tensor inputs =
      padded_channels(pool, transformed_pixels(pool, first.floats(), plan_.transforms, x), channels_, layout_.channels);
  const Sweep sweep(window_, inputs, x.dtype);
  const float* known = plan_.transforms.empty() ? floats_or_null(x_ranges) : nullptr;
  std::vector<ImageScale> scales;
  if (layout_.per_image && x.dtype == Dtype::f32) scales = image_scales(pool, first.floats(), plan_, inputs, known);
  multiply(pool, sweep, Patches(pool, first, layout_, sweep, inputs, std::move(scales)), whole, ranges);
}

std::pair<Tensor, OptionalTensor> Conv::run(const Engine& engine, const Tensor& x, const OptionalTensor& x_ranges,
                                            Activation activation, const OptionalTensor& residual, bool allow_in_place,
                                            const std::optional<InputPlan>& residual_plan,
                                            const std::optional<InputPlan>& output_plan) const {
  const Sweep sweep(window_, x, x.dtype == Dtype::i8 && takes_int8() ? Dtype::i8 : Dtype::f32);
  const int64_t parts = int64_t(parts_->size()), channels = channels_ * parts;
  require(sweep.channels == channels, "This convolution takes images of ", channels, " channels.");
  const Shape shape = sweep.output_shape(parts_->front().outputs() * parts);
  require(!residual_plan || (residual && has_int8_epilogue(activation)), "This convolution takes no int8 residual.");
  if (residual) residual->expect(residual_plan ? Dtype::i8 : Dtype::f32, shape);
  if (x_ranges) x_ranges->expect(Dtype::f32, {sweep.batch, 2});
  const StaticScale residual_scale = static_scale(residual_plan), output_scale = static_scale(output_plan);
  // A recorded step would add to its own last result, and could not turn to floats for a value that is not finite.
  const bool quantizing = output_plan && has_int8_epilogue(activation) && !engine.is_recording();
  const bool floats = !quantizing && !residual_plan;
  const bool in_place =
      floats && allow_in_place && residual && residual->writable && !residual->overlaps(x) && !engine.is_recording();
  const Tensor y = in_place ? *residual : Tensor::empty(shape, quantizing ? Dtype::i8 : Dtype::f32);
  if (sweep.batch == 0) return {y, std::nullopt};
  const OptionalTensor y_ranges =
      floats && layout_.per_image ? OptionalTensor(Tensor::empty({sweep.batch, 2})) : std::nullopt;
  const auto not_finite = std::make_shared<std::atomic<bool>>(false);
  engine.submit([=, self = *this](Pool& pool) {
    const Destination whole{
        .out = quantizing ? nullptr : y.floats(),
        .residual = residual_plan ? nullptr : floats_or_null(residual),
        .stride = y.shape[3],
        .activation = activation,
        .codes = {residual_plan ? residual->as<int8_t>() : nullptr, quantizing ? y.as<int8_t>() : nullptr,
                  &residual_scale, &output_scale},
        .not_finite = not_finite.get(),
    };
    ImageRanges ranges(self.parts_->front().floats(), y);
    self.compute(pool, x, x_ranges, whole, y_ranges ? &ranges : nullptr);
    if (y_ranges) ranges.write(y_ranges->floats());
  });
  if (*not_finite) return run(engine, x, x_ranges, activation, residual, allow_in_place, residual_plan, std::nullopt);
  return {y, y_ranges};
}

}  // namespace qk
