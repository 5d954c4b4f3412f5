#include "drivers/group_norm.h"

#include <cmath>
#include <numeric>

namespace qk {
namespace {

constexpr int64_t kTileFloats = 1 << 15;
constexpr int64_t kMostTiles = 32;  // of a sample, which bounds the memory of their partial sums

// Each sample's pixels cut into tiles. Their size follows from the shape alone, so threads do not change a sum.
struct Tiling {
  Tiling(const Tensor& x, const GroupNorm& layer) {
    require(x.expect(Dtype::f32).rank() >= 2, "Shape ", x.shape, " has too few axes for a group norm.");
    batch = x.shape[0];
    channels = x.shape.back();
    require(layer.groups > 0 && channels > 0 && channels % layer.groups == 0, layer.groups, " groups do not divide ",
            channels, " channels.");
    for (const OptionalTensor& vector : {layer.weight, layer.bias}) {
      if (vector) vector->expect(Dtype::f32, {channels});
    }
    run = channels / layer.groups;
    pixels = batch ? x.size() / batch / channels : 0;
    tile_pixels = std::max(ceil_div(kTileFloats, channels), ceil_div(pixels, kMostTiles));
    tiles = ceil_div(pixels, tile_pixels);
  }

  // Calls task(tile's number, sample, offset of its first float, pixels) for each tile.
  template <class Task>
  void each(Pool& pool, const Task& task) const {
    pool.run_ranges(batch * tiles, kTileFloats / std::max<int64_t>(pixels * channels, 1),
                    [&](int64_t tile, int64_t end) {
                      for (; tile < end; ++tile) {
                        const int64_t sample = tile / tiles, first = tile % tiles * tile_pixels;
                        task(tile, sample, (sample * pixels + first) * channels, std::min(tile_pixels, pixels - first));
                      }
                    });
  }

  int64_t batch, channels, run, pixels, tile_pixels, tiles;
};

// One group of one sample. The sums have an entry for each of its channels.
struct Group {
  int64_t first_channel;
  int64_t index;  // of that channel in [batch, channels]
  double mean, inverse_size;
  const double* dy_sums;
  const double* dy_unit_sums;  // of dy times the standardized input
};

// Calls visit(group) in order. Sums are taken about a value of the group, so a large mean costs no precision.
template <class Visit>
void each_group(Pool& pool, const ImageKernels& kernels, const Tiling& t, const float* x, const float* dy, double eps,
                const Visit& visit) {
  if (t.tiles == 0) return;
  const int64_t tile_sums = (dy ? 4 : 2) * t.channels;
  std::vector<float> centres(t.batch * t.channels);
  for (int64_t index = 0; index < t.batch * t.channels; index += t.run) {
    std::fill_n(&centres[index], t.run, x[index / t.channels * t.pixels * t.channels + index % t.channels]);
  }
  std::vector<double> partial(t.batch * t.tiles * tile_sums);
  t.each(pool, [&](int64_t tile, int64_t sample, int64_t offset, int64_t pixels) {
    const Centred rows{x + offset, &centres[sample * t.channels], pixels, t.channels};
    kernels.moments(rows, dy ? dy + offset : nullptr, &partial[tile * tile_sums]);
  });
  for (int64_t sample = 0; sample < t.batch; ++sample) {
    double* sums = &partial[sample * t.tiles * tile_sums];
    for (int64_t tile = 1; tile < t.tiles; ++tile) {
      for (int64_t i = 0; i < tile_sums; ++i) sums[i] += sums[tile * tile_sums + i];
    }
    for (int64_t channel = 0; channel < t.channels; channel += t.run) {
      const auto row = [&](int which) { return sums + which * t.channels + channel; };
      const auto average = [&](int which) {
        return std::accumulate(row(which), row(which) + t.run, 0.0) / double(t.pixels * t.run);
      };
      const int64_t index = sample * t.channels + channel;
      const double drift = average(0), variance = std::max(average(1) - drift * drift, 0.0);
      const double inverse_size = 1 / std::sqrt(variance + eps);
      for (int64_t i = 0; dy && i < t.run; ++i) row(3)[i] = (row(3)[i] - drift * row(2)[i]) * inverse_size;
      visit(Group{channel, index, centres[index] + drift, inverse_size, dy ? row(2) : nullptr, dy ? row(3) : nullptr});
    }
  }
}

// The last pass: y = (x - mean) * gain + shift + dy * dy_gain, with those for each sample and channel.
class Rescaling {
 public:
  explicit Rescaling(const Tiling& t)
      : t_(t), centres_(t.batch * t.channels), gains_(centres_), shifts_(centres_), dy_gains_(centres_) {}

  void set(int64_t index, double mean, double gain, double shift, double dy_gain = 0) {
    centres_[index] = float(mean);
    gains_[index] = float(gain);
    shifts_[index] = float(shift + (centres_[index] - mean) * gain);  // makes up for the mean's rounding
    dy_gains_[index] = float(dy_gain);
  }

  void apply(Pool& pool, const ImageKernels& kernels, const float* x, const float* dy, float* y) const {
    t_.each(pool, [&](int64_t, int64_t sample, int64_t offset, int64_t pixels) {
      const int64_t at = sample * t_.channels;
      kernels.rescale({x + offset, &centres_[at], pixels, t_.channels}, &gains_[at], &shifts_[at],
                      dy ? dy + offset : nullptr, &dy_gains_[at], y + offset);
    });
  }

 private:
  const Tiling& t_;
  std::vector<float> centres_, gains_, shifts_, dy_gains_;
};

double entry(const OptionalTensor& vector, int64_t channel, double absent) {
  return vector ? vector->floats()[channel] : absent;
}

}  // namespace

Tensor group_norm(const Engine& engine, const Tensor& x, const GroupNorm& layer) {
  const Tiling t(x, layer);
  const Tensor y = Tensor::empty(x.shape);
  const ImageKernels* kernels = &engine.kernels().floats->images;
  engine.submit([=](Pool& pool) {
    Rescaling rescaling(t);
    each_group(pool, *kernels, t, x.floats(), nullptr, layer.eps, [&](const Group& group) {
      for (int64_t i = 0, channel = group.first_channel; i < t.run; ++i, ++channel) {
        const double gain = entry(layer.weight, channel, 1) * group.inverse_size;
        rescaling.set(group.index + i, group.mean, gain, entry(layer.bias, channel, 0));
      }
    });
    rescaling.apply(pool, *kernels, x.floats(), nullptr, y.floats());
  });
  return y;
}

std::tuple<Tensor, Tensor, Tensor> group_norm_backward(const Engine& engine, const Tensor& x, const Tensor& dy,
                                                       const GroupNorm& layer) {
  const Tiling t(x, layer);
  dy.expect(Dtype::f32, x.shape);
  const Tensor dx = Tensor::empty(x.shape), dweight = Tensor::empty({t.channels}), dbias = Tensor::empty({t.channels});
  const ImageKernels* kernels = &engine.kernels().floats->images;
  engine.submit([=](Pool& pool) {
    Rescaling rescaling(t);
    std::vector<double> weight_sums(t.channels), bias_sums(t.channels);
    each_group(pool, *kernels, t, x.floats(), dy.floats(), layer.eps, [&](const Group& group) {
      double pull = 0, pull_along_unit = 0;
      for (int64_t i = 0, channel = group.first_channel; i < t.run; ++i, ++channel) {
        weight_sums[channel] += group.dy_unit_sums[i];
        bias_sums[channel] += group.dy_sums[i];
        pull += entry(layer.weight, channel, 1) * group.dy_sums[i];
        pull_along_unit += entry(layer.weight, channel, 1) * group.dy_unit_sums[i];
      }
      const double share = -group.inverse_size / double(t.pixels * t.run);
      for (int64_t i = 0; i < t.run; ++i) {
        rescaling.set(group.index + i, group.mean, pull_along_unit * share * group.inverse_size, pull * share,
                      entry(layer.weight, group.first_channel + i, 1) * group.inverse_size);
      }
    });
    rescaling.apply(pool, *kernels, x.floats(), dy.floats(), dx.floats());
    for (int64_t channel = 0; channel < t.channels; ++channel) {
      dweight.floats()[channel] = float(weight_sums[channel]);
      dbias.floats()[channel] = float(bias_sums[channel]);
    }
  });
  return {dx, dweight, dbias};
}

}  // namespace qk
