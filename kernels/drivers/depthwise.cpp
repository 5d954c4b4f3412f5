#include "drivers/depthwise.h"

namespace qk {
namespace {

// A band's input rows stay in the second-level cache between being quantized and being used.
constexpr int64_t kBandFloats = 1 << 16;

}  // namespace

// Some output rows of one image. The pointers are at the image's start.
struct Depthwise::Band {
  int64_t first_row, end_row;
  const float* x;
  const float* residual;
  float* y;
  ImageScale scale;
  Activation activation;
};

Depthwise::Depthwise(Tensor weights, Tensor gains, Tensor bias, InputPlan plan, const Window& window, int64_t channels)
    : weights_(weights.expect_rank(Dtype::f32, 2)),
      gains_(gains.expect(Dtype::f32, {outputs()})),
      bias_(bias.expect(Dtype::f32, {outputs()})),
      plan_(std::move(plan)),
      window_(window),
      channels_(channels) {
  require(weights_.shape[0] == window.taps() && channels > 0 && outputs() > 0 && outputs() % channels == 0,
          "Depthwise weights of shape ", weights_.shape, " do not fit their window and ", channels, " channels.");
  require(plan_.transforms.empty() && window.taps() <= kMostExactTaps, "This convolution needs the general form.");
}

// The input with one value for each output channel. Quantized values are held as whole floats.
const float* Depthwise::prepared(const FloatKernels& kernels, const float* x, int64_t pixels, ImageScale scale) const {
  if (!plan_.quantized && outputs() == channels_) return x;
  thread_local Scratch scratch;
  float* values = scratch.get<float>(pixels * outputs());
  if (const int64_t repeats = outputs() / channels_; repeats > 1) {
    for (int64_t i = 0; i < pixels * channels_; ++i) std::fill_n(values + i * repeats, repeats, x[i]);
    x = values;
  }
  if (plan_.quantized) {
    const float least = (plan_.affine ? -128 : -127) - float(scale.zero_point), most = 127 - float(scale.zero_point);
    kernels.images.steps(x, values, pixels * outputs(), inverse_of(scale.scale), least, most);
  }
  return values;
}

void Depthwise::run_band(const FloatKernels& kernels, const Sweep& sweep, const Band& band) const {
  const auto inside = [&](int64_t row) { return std::clamp<int64_t>(row, 0, sweep.height) * sweep.width; };
  const int64_t width = outputs();
  const int64_t first = inside(sweep.top({0, band.first_row, 0}));
  const int64_t end = inside(sweep.top({0, band.end_row - 1, 0}) + sweep.extent(0));
  const float* inputs = prepared(kernels, band.x + first * channels_, end - first, band.scale);
  const float *pixels[kMostExactTaps], *weights[kMostExactTaps];
  for (int64_t row = band.first_row; row < band.end_row; ++row) {
    for (int64_t column = 0, run; column < sweep.columns; column += run) {
      // Windows that meet no padding at their sides have the same taps.
      const int64_t left = sweep.left({0, row, column}), room = sweep.width - left - sweep.extent(1);
      run = left < 0 || room < 0 ? 1 : room / window_.stride[1] + 1;
      Taps taps{pixels, 0, width};
      sweep.each_tap({0, row, column}, [&](int64_t tap, int64_t pixel) {
        if (pixel < 0) return;
        weights[taps.count] = weights_.floats() + tap * width;
        pixels[taps.count++] = inputs + (pixel - first) * width;
      });
      const int64_t at = (row * sweep.columns + column) * width;
      const float* residual = band.residual ? band.residual + at : nullptr;
      const int64_t step = window_.stride[1] * width;
      kernels.images.depthwise(taps, {weights, band.scale.scale, gains_.floats(), bias_.floats(), residual, run, step},
                               band.y + at);
    }
    float* out = band.y + row * sweep.columns * width;
    if (band.activation != Activation::none) kernels.activate(out, out, sweep.columns * width, band.activation);
  }
}

Tensor Depthwise::run(const Engine& engine, const Tensor& x, Activation activation,
                      const OptionalTensor& residual) const {
  const Sweep sweep(window_, x);
  require(sweep.channels == channels_, "This convolution takes images of ", channels_, " channels.");
  const Tensor y = Tensor::empty(sweep.output_shape(outputs()));
  if (residual) residual->expect(Dtype::f32, y.shape);
  const int64_t row_floats = checked_product({sweep.width, outputs(), window_.stride[0]});
  const int64_t band_rows = std::max(kBandFloats / row_floats, window_.kernel[0] * window_.dilation[0]);
  const int64_t bands = ceil_div(sweep.rows, band_rows);
  const FloatKernels* kernels = engine.kernels().floats;
  engine.submit([=, self = *this](Pool& pool) {
    const auto scales = self.plan_.quantized ? image_scales(pool, *kernels, self.plan_, x)
                                             : std::vector<ImageScale>(sweep.batch, {1, 0});
    pool.run(sweep.batch * bands, [&](int64_t task) {
      const int64_t image = task / bands, row = task % bands * band_rows, at = image * (y.size() / sweep.batch);
      self.run_band(*kernels, sweep,
                    {row, std::min(row + band_rows, sweep.rows), x.floats() + image * sweep.image_floats(),
                     residual ? residual->floats() + at : nullptr, y.floats() + at, scales[image], activation});
    });
  });
  return y;
}

}  // namespace qk
