// Memory-bound operations: elementwise ones, copies, transposes and pooling.
#include "epilogue.cuh"
#include "operands.cuh"

// The epilogue alone, for matmuls that cuBLAS ran. A thread takes two neighbours.
KERNEL void matmul_epilogue(const float* x, Output out) {
  enter();
  const int pairs = ceil_div(out.columns, 2), column = thread_index() % pairs * 2;
  const i64 row = thread_index() / pairs;
  if (row >= out.rows) return;
  x += row * out.columns;
  float v[1][1][2] = {{{x[column], x[min(column + 1, out.columns - 1)]}}};
  finish<1, 2>(v, out, row, column, out.columns);
}

KERNEL void activate(const float* x, float* y, i64 size, int activation) {
  enter();
  if (thread_index() >= size) return;
  float v[1][1][2] = {{{x[thread_index()]}}};
  activate_side<0>(v, activation);
  y[thread_index()] = v[0][0][0];
}

KERNEL void combine(const float* a, const float* b, float* y, i64 size, int multiply) {
  enter();
  const i64 at = thread_index();
  if (at < size) y[at] = multiply ? a[at] * b[at] : a[at] + b[at];
}

KERNEL void scale(const float* x, float* y, i64 size, double factor) {
  enter();
  if (thread_index() < size) y[thread_index()] = x[thread_index()] * float(factor);
}

// Runs of `width` values, each `from_stride` after the last, to `start` in runs that lie `to_stride` apart.
KERNEL void copy_runs(const float* from, float* to, i64 runs, i64 width, i64 from_stride, i64 to_stride, i64 start) {
  enter();
  const i64 run = thread_index() / width, at = thread_index() % width;
  if (run < runs) to[run * to_stride + start + at] = from[run * from_stride + at];
}

// A bad index gives NaN.
KERNEL void take_rows(const float* x, const int* rows, float* y, i64 count, i64 width, int available) {
  enter();
  if (thread_index() >= count * width) return;
  const int row = rows[thread_index() / width];
  y[thread_index()] = row >= 0 && row < available ? x[row * width + thread_index() % width] : not_a_number();
}

// Each of `count` results is a weighted sum of `terms` rows. A bad index gives NaN.
KERNEL void sum_rows(const float* x, const int* rows, const float* weights, float* y, i64 count, i64 terms, i64 width,
                     i64 available) {
  enter();
  if (thread_index() >= count * width) return;
  const i64 first = thread_index() / width * terms;
  float sum = 0.f;
  for (i64 term = first; term < first + terms; ++term) {
    const int row = rows[term];
    sum += row >= 0 && row < available ? weights[term] * x[row * width + thread_index() % width] : not_a_number();
  }
  y[thread_index()] = sum;
}

// Matrices of [rows, columns] to [columns, rows], through 32 x 32 tiles so that both sides are coalesced.
KERNEL void __launch_bounds__(256) transpose(const float* x, float* y, int rows, int columns) {
  __shared__ float tile[32][33];
  enter();
  const int across = ceil_div(columns, 32), down = ceil_div(rows, 32), lane = threadIdx.x % 32;
  const int left = blockIdx.x % across * 32, top = blockIdx.x / across % down * 32;
  const i64 matrix = i64(blockIdx.x / across / down) * rows * columns;
  UNROLL for (int n = 0; n < 4; ++n) {
    const int i = threadIdx.x / 32 + 8 * n;
    if (top + i < rows && left + lane < columns) tile[i][lane] = x[matrix + i64(top + i) * columns + left + lane];
  }
  __syncthreads();
  UNROLL for (int n = 0; n < 4; ++n) {
    const int i = threadIdx.x / 32 + 8 * n;
    if (left + i < columns && top + lane < rows) y[matrix + i64(left + i) * rows + top + lane] = tile[lane][i];
  }
}

// In the order of specs.TOKEN_POOLINGS.
enum Pooling { FIRST, LAST, MEAN, MAX, MEAN_SQRT_LEN, WEIGHTED_MEAN };

KERNEL void pool_tokens(const float* x, const int* offsets, float* y, int count, int width, int mode) {
  enter();
  const i64 sequence = thread_index() / width;
  if (sequence >= count) return;
  const int length = offsets[sequence + 1] - offsets[sequence];
  x += i64(offsets[sequence]) * width + thread_index() % width;
  if (mode == FIRST || mode == LAST) {
    y[thread_index()] = x[mode == FIRST ? 0 : i64(length - 1) * width];
    return;
  }
  double sum = 0;
  float top = -infinity();
  for (int i = 0; i < length; ++i) {
    const float value = x[i64(i) * width];
    sum += mode == WEIGHTED_MEAN ? (i + 1.0) * value : value, top = larger(top, value);
  }
  const double divisor = mode == MEAN            ? length
                         : mode == MEAN_SQRT_LEN ? sqrt(double(length))
                                                 : length * (length + 1.0) / 2;
  y[thread_index()] = mode == MAX ? top : float(sum / divisor);
}

KERNEL void pool_pixels(const float* x, float* y, int pixels, int channels, int average, Window window) {
  enter();
  if (thread_index() / channels >= pixels) return;
  const Corner corner = corner_of(window, thread_index() / channels);
  x += thread_index() % channels;
  double sum = 0;
  float top = -infinity();
  for (int tap_y = 0; tap_y < window.kernel_height; ++tap_y) {
    for (int tap_x = 0; tap_x < window.kernel_width; ++tap_x) {
      const i64 pixel = pixel_under(window, corner, tap_y, tap_x);
      if (pixel >= 0) sum += x[pixel * channels], top = larger(top, x[pixel * channels]);
    }
  }
  y[thread_index()] = average ? float(sum / window.kernel_height / window.kernel_width) : top;
}
