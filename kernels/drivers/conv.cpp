#include "drivers/conv.h"

namespace qk {
namespace {

// With fewer groups of rows than this, a task waits for its weights.
constexpr int64_t kLeastBandGroups = 4;

bool alike(const Weights& a, const Weights& b) {
  return a.values.shape == b.values.shape && a.storage == b.storage && a.block == b.block &&
         a.scales.dtype == b.scales.dtype && a.zero_points.has_value() == b.zero_points.has_value();
}

}  // namespace

Conv::Conv(const Engine& engine, const std::vector<Weights>& weights, const std::vector<OptionalTensor>& biases,
           InputPlan plan, const Window& window, int64_t channels, bool blocked)
    : parts_(std::make_shared<std::vector<Matrix>>()), plan_(plan), window_(window) {
  require(!weights.empty() && weights.size() == biases.size(),
          "A convolution needs weights and a bias for each group.");
  const Weights& first = weights[0];
  layout_ = {channels, first.width() / window.taps(), plan.rounded && !blocked};
  const bool blocks_fit = !plan.rounded || (blocked ? layout_.tap_width % first.block == 0 : first.blocks() == 1);
  require(first.width() % window.taps() == 0 && 0 < channels && channels <= layout_.tap_width && blocks_fit,
          "Weights of shape ", first.values.shape, " do not fit their window and ", channels, " channels.");
  require(!blocked || !plan.rounded || !plan.affine, "Affine activations need weights with one scale per channel.");
  for (const Transform& transform : plan.transforms) transform.check_width(channels * int64_t(weights.size()));
  plan.transforms.clear();
  parts_->reserve(weights.size());
  for (size_t part = 0; part < weights.size(); ++part) {
    require(alike(weights[part], first), "The groups of a convolution must have weights of one kind.");
    parts_->emplace_back(engine, weights[part], biases[part], plan, false);
  }
}

// A task gathers a band of rows for itself, so panels are shared out only where there are too few bands.
void Conv::multiply(Pool& pool, const Sweep& sweep, const Tensor& x, const Destination& whole) const {
  const Matrix& first = parts_->front();
  const bool ranged = layout_.per_image && !plan_.scale;
  const Patches patches(pool, first, layout_, sweep, x.floats(),
                        ranged ? image_scales(pool, first.floats(), plan_, x) : std::vector<ImageScale>());
  const int64_t pixels = sweep.output_pixels(), count = ceil_div(pixels, kGroupRows), parts = int64_t(parts_->size());
  int64_t bands = ceil_div(count, first.cached_groups());
  if (round_up(bands, pool.threads()) * kLeastBandGroups <= count) bands = round_up(bands, pool.threads());
  const int64_t panels = first.panels(), runs = std::min(ceil_div(pool.threads(), bands * parts), panels);
  pool.run(parts * bands * runs, [&](int64_t task) {
    const int64_t part = task / (bands * runs), band = task / runs % bands, run = task % runs;
    const int64_t first_row = band * count / bands * kGroupRows;
    const int64_t rows = std::min(pixels, (band + 1) * count / bands * kGroupRows) - first_row;
    thread_local Scratch scratch;
    uint8_t* groups = scratch.get<uint8_t>(ceil_div(rows, kGroupRows) * first.group_bytes());
    for (int64_t row = 0; row < rows; row += kGroupRows) {
      patches.fill(sweep.place(first_row + row), int(std::min<int64_t>(kGroupRows, rows - row)), part,
                   groups + row / kGroupRows * first.group_bytes());
    }
    const int64_t at = first_row * whole.stride + part * first.outputs();
    const Destination own{whole.out + at, whole.residual ? whole.residual + at : nullptr, whole.stride,
                          whole.activation};
    (*parts_)[part].multiply(groups, rows, run * panels / runs, (run + 1) * panels / runs, own);
  });
}

Tensor Conv::run(const Engine& engine, const Tensor& x, Activation activation, const OptionalTensor& residual) const {
  const Sweep sweep(window_, x);
  const int64_t parts = int64_t(parts_->size()), channels = layout_.channels * parts;
  require(sweep.channels == channels, "This convolution takes images of ", channels, " channels.");
  const Tensor y = Tensor::empty(sweep.output_shape(parts_->front().outputs() * parts));
  if (residual) residual->expect(Dtype::f32, y.shape);
  if (sweep.batch == 0) return y;
  engine.submit([=, self = *this](Pool& pool) {
    const Tensor inputs = transformed_pixels(pool, self.parts_->front().floats(), self.plan_.transforms, x);
    self.multiply(pool, sweep, inputs, {y.floats(), floats_or_null(residual), y.shape[3], activation});
  });
  return y;
}

}  // namespace qk
