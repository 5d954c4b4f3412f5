// Int8 tensor-core products and convolutions, for every scheme, on Ampere and later. A convolution is a product whose
// rows are gathered from the image as they are loaded. Eight warps, 2 x 4, take 64 x 32 results each.
#include "epilogue.cuh"
#include "operands.cuh"

constexpr int TILE = 128, THREADS = 256;
constexpr int STAGES = 4;  // 72 KiB, which every card from Ampere on has

// Two steps of 32 codes for each input row and each output, with the scales of the blocks that they lie in.
struct Stage {
  int4 inputs[TILE * 4], weights[TILE * 4];
  float input_scales[2][TILE], weight_scales[2][TILE];
};

// Chunks are permuted so that one chunk of eight neighbouring rows covers all banks.
INLINE int slot(int row, int chunk) { return row * 4 + (chunk ^ (row / 2 % 4)); }

// A thread loads one 16-byte chunk of two input rows and two outputs into each stage. Rows past the end repeat the
// last.
template <bool Blocked>
struct Loader {
  const Codes& x;
  const Matrix& w;
  const Window& window;
  Corner corners[2];
  int outputs[2], group, at, within, tap_y = 0, tap_x = 0;

  INLINE Loader(const Codes& x, const Matrix& w, const Window& window, int row, int rows, int column, int end,
                int group)
      : x(x), w(w), window(window), group(group), at(threadIdx.x % 4 * 16), within(at) {
    UNROLL for (int i = 0; i < 2; ++i) {
      corners[i] = corner_of(window, min(row + int(threadIdx.x / 4) + 64 * i, rows - 1));
      outputs[i] = min(column + int(threadIdx.x / 4) + 64 * i, end - 1);
    }
  }

  INLINE void load_next(Stage& stage) {
    const int chunk = threadIdx.x % 4, run = w.blocks * w.span;
    if (at >= w.stride) return;
    for (; within >= run; within -= run) {
      if (++tap_x == window.kernel_width) tap_x = 0, ++tap_y;
    }
    const int block = Blocked ? within / w.span : 0;
    UNROLL for (int i = 0; i < 2; ++i) {
      const int row = threadIdx.x / 4 + 64 * i;
      const i64 pixel = pixel_under(window, corners[i], tap_y, tap_x);
      const i64 source = pixel < 0 ? 0 : pixel * window.groups + group;
      if (!Blocked && pixel < 0 && x.offsets) {
        const int zeros = unsigned(-x.offsets[corners[i].image] & 255) * FOUR_ONES;
        stage.inputs[slot(row, chunk)] = make_int4(zeros, zeros, zeros, zeros);
      } else {
        copy16(&stage.inputs[slot(row, chunk)], x.codes + source * run + within, pixel >= 0);
      }
      copy16(&stage.weights[slot(row, chunk)], w.values + i64(outputs[i]) * w.stride + at);
      if (Blocked && chunk % 2 == 0) {
        copy4(&stage.input_scales[chunk / 2][row], x.scales + source * w.blocks + block, pixel >= 0);
      } else if (Blocked) {
        const i64 tap = (i64(outputs[i]) * window.kernel_height + tap_y) * window.kernel_width + tap_x;
        copy4(&stage.weight_scales[chunk / 2][row], w.scales + tap * w.blocks + block);
      }
    }
    at += 64, within += 64;
  }
};

// A thread's exact sums: rows 8 apart, by pairs of columns 8 apart. Affine weights also need each row's sum of codes,
// which is a product with ones.
struct Sums {
  int products[8][4][2] = {}, codes[8][2] = {};

  INLINE void add_step(const Stage& stage, int step, bool affine) {
    const int lane = threadIdx.x % 32, top = threadIdx.x / 128 * 64, left = threadIdx.x / 32 % 4 * 32;
    int b[2][4];
    UNROLL for (int j = 0; j < 2; ++j) {
      load_tiles(b[j], &stage.weights[slot(left + 16 * j + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2)]);
    }
    UNROLL for (int i = 0; i < 8; i += 2) {
      int a[4];
      load_tiles(a, &stage.inputs[slot(top + 8 * i + lane % 16, 2 * step + lane / 16)]);
      UNROLL for (int j = 0; j < 4; ++j) {
        multiply_tiles(products[i][j], products[i + 1][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
      if (affine) multiply_tiles(codes[i], codes[i + 1], a, FOUR_ONES, FOUR_ONES);
    }
  }
};

// Where a thread's results begin within the tile.
INLINE int own_row() { return threadIdx.x / 128 * 64 + threadIdx.x % 32 / 4; }
INLINE int own_column() { return threadIdx.x / 32 % 4 * 32 + threadIdx.x % 4 * 2; }

// Add a finished block's sums, scaled, to the results, and start the sums again.
INLINE void fold_block(float (&v)[8][4][2], Sums& sums, const Stage& stage, int step, const Matrix& w, int block,
                       int column, int end) {
  if (w.zero_points) {
    UNROLL for (int n = 0; n < 8; ++n) {
      const int output = min(column + n / 2 * 8 + n % 2, end - 1);
      const int zero_point = w.zero_points[i64(output) * (w.stride / w.span) + block];
      UNROLL for (int i = 0; i < 8; ++i) sums.products[i][n / 2][n % 2] -= zero_point * sums.codes[i][0];
    }
    UNROLL for (int i = 0; i < 8; ++i) sums.codes[i][0] = sums.codes[i][1] = 0;
  }
  UNROLL for (int n = 0; n < 8; ++n) {
    const float scale = stage.weight_scales[step][own_column() + n / 2 * 8 + n % 2];
    UNROLL for (int i = 0; i < 8; ++i) {
      int& sum = sums.products[i][n / 2][n % 2];
      v[i][n / 2][n % 2] = fmaf(sum * stage.input_scales[step][own_row() + 8 * i], scale, v[i][n / 2][n % 2]);
      sum = 0;
    }
  }
}

// The results where one scale covers each image and each output.
INLINE void scale_whole(float (&v)[8][4][2], const Sums& sums, const Codes& x, const Matrix& w, int pixels, int row,
                        int rows, int column, int end) {
  float scales[8];
  int offsets[8];
  UNROLL for (int i = 0; i < 8; ++i) {
    const int image = min(row + 8 * i, rows - 1) / pixels;
    scales[i] = x.scales[image], offsets[i] = x.offsets ? x.offsets[image] : 0;
  }
  UNROLL for (int n = 0; n < 8; ++n) {
    const int output = min(column + n / 2 * 8 + n % 2, end - 1);
    const int weight_sum = x.offsets ? w.sums[output] : 0, zero_point = w.zero_points ? w.zero_points[output] : 0;
    UNROLL for (int i = 0; i < 8; ++i) {
      const int sum =
          centred(sums.products[i][n / 2][n % 2], offsets[i], weight_sum, zero_point, sums.codes[i][0], w.stride);
      v[i][n / 2][n % 2] = sum * scales[i] * w.scales[output];
    }
  }
}

template <bool Blocked>
INLINE void product(const Codes& x, const Matrix& w, const Window& window, const Output& out) {
  enter();
  Stage* stages = (Stage*)dynamic_shared();
  const int outputs = out.columns / window.groups, across = ceil_div(outputs, TILE), down = ceil_div(out.rows, TILE);
  const int group = blockIdx.x / down / across, end = (group + 1) * outputs;
  const int row = blockIdx.x % down * TILE, column = group * outputs + blockIdx.x / down % across * TILE;
  Loader<Blocked> loader(x, w, window, row, out.rows, column, end, group);
  Sums sums;
  float v[8][4][2] = {};
  int block = 0, block_end = w.span;
  ROLLED for (int turn = 1 - STAGES; turn * 64 < w.stride; ++turn) {
    await_copies<STAGES - 2>();
    __syncthreads();
    loader.load_next(stages[(turn + STAGES - 1) % STAGES]);
    commit_copies();
    if (turn < 0) continue;
    UNROLL for (int step = 0; step < 2; ++step) {
      const int done = turn * 64 + step * 32 + 32;
      if (done > w.stride) break;
      sums.add_step(stages[turn % STAGES], step, w.zero_points);
      if (Blocked && done == block_end) {
        fold_block(v, sums, stages[turn % STAGES], step, w, block++, column + own_column(), end);
        block_end += w.span;
      }
    }
  }
  if (!Blocked) {
    const int pixels = window.out_height * window.out_width;
    scale_whole(v, sums, x, w, pixels, row + own_row(), out.rows, column + own_column(), end);
  }
  finish<8, 8>(v, out, row + own_row(), column + own_column(), end);
}

KERNEL void __launch_bounds__(THREADS, 2) tiled_codes(Codes x, Matrix w, Window window, Output out) {
  product<false>(x, w, window, out);
}

KERNEL void __launch_bounds__(THREADS) tiled_blocks(Codes x, Matrix w, Window window, Output out) {
  product<true>(x, w, window, out);
}
