#include "drivers/window.h"

namespace qk {
namespace {

template <class Sizes>
Sizes within(Sizes sizes, int64_t least, int64_t most) {
  for (int64_t size : sizes) {
    require(least <= size && size <= most, "A window's setting of ", size, " is outside ", least, " to ", most, ".");
  }
  return sizes;
}

int64_t positions(const Window& window, int axis, int64_t size) {
  const int64_t padded = size + window.padding[2 * axis] + window.padding[2 * axis + 1];
  const int64_t max_distance = window.dilation[axis] * (window.kernel[axis] - 1) + 1;
  return size < 1 || padded < max_distance ? 0 : (padded - max_distance) / window.stride[axis] + 1;
}

}  // namespace

Window::Window(Pair kernel, Pair stride, Pair dilation, std::array<int64_t, 4> padding)
    : kernel(within(kernel, 1, INT32_MAX)),
      stride(within(stride, 1, 1 << 15)),
      dilation(within(dilation, 1, 1 << 15)),
      padding(within(padding, 0, 1 << 15)) {
  checked_product({kernel[0], kernel[1]});
}

Sweep::Sweep(const Window& window, const Tensor& x, Dtype dtype)
    : window(window),
      batch(x.expect_rank(dtype, 4).shape[0]),
      height(x.shape[1]),
      width(x.shape[2]),
      channels(x.shape[3]),
      rows(positions(window, 0, height)),
      columns(positions(window, 1, width)) {
  require(rows > 0 && columns > 0, "An input of ", height, " x ", width, " is smaller than a window of ",
          window.kernel[0], " x ", window.kernel[1], ".");
  checked_product({height, width, channels});
  checked_product({rows, columns, batch});
}

}  // namespace qk
