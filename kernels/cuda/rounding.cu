// Smoothing, rotating and rounding a layer's inputs. Codes match the reference bit for bit: the `_rn` operations
// are those that the compiler never fuses. A thread holds eight neighbours, so a warp holds the largest rotation.
#include "operands.cuh"

struct Transform {
  const float* multipliers;  // applied first, or null
  int rotation;              // 1 for none
  float gain;
};

struct Rounding {
  int affine, fixed, zero_point;
  float scale;
};

// The values from `at` on in a row of `width`, transformed. All lanes of a warp must call this together.
INLINE void load_transformed(float (&v)[8], const float* row, int at, int width, const Transform& transform) {
  load8(v, row + at, width - at);
  if (transform.multipliers) {
    float multipliers[8];
    load8(multipliers, transform.multipliers + at, width - at);
    UNROLL for (int i = 0; i < 8; ++i) v[i] = __fmul_rn(v[i], multipliers[i]);
  }
  if (transform.rotation == 1) return;
  UNROLL for (int stride = 1; stride < 8; stride *= 2) {
    if (stride >= transform.rotation) break;
    UNROLL for (int i = 0; i < 8; ++i) {
      if (i & stride) continue;
      const float a = v[i], b = v[i + stride];
      v[i] = __fadd_rn(a, b), v[i + stride] = __fadd_rn(a, -b);
    }
  }
  for (int lanes = 1; 8 * lanes < transform.rotation; lanes *= 2) {
    const float sign = threadIdx.x & lanes ? -1.f : 1.f;
    UNROLL for (int i = 0; i < 8; ++i) v[i] = fmaf(sign, v[i], __shfl_xor_sync(ALL_LANES, v[i], lanes));
  }
  UNROLL for (int i = 0; i < 8; ++i) v[i] = __fmul_rn(v[i], transform.gain);
}

// How far values reach below and above zero.
struct Range {
  float below = 0.f, above = 0.f;

  INLINE void include(const float (&v)[8]) {
    UNROLL for (int i = 0; i < 8; ++i) below = larger(below, -v[i]), above = larger(above, v[i]);
  }
};

struct Grid {
  float scale, inverse, least, most;
  int offset;

  INLINE Grid(const Range& range, const Rounding& rounding) {
    scale = rounding.fixed    ? rounding.scale
            : rounding.affine ? __fdiv_rn(__fadd_rn(range.above, range.below), 255.f)
                              : __fdiv_rn(larger(range.above, range.below), 127.f);
    inverse = scale >= 1.17549435e-38f ? __fdiv_rn(1.f, scale) : 0.f;
    least = !rounding.affine ? -127.f
            : rounding.fixed ? float(-128 - rounding.zero_point)
                             : rintf(__fmul_rn(-range.below, inverse));
    most = rounding.affine ? least + 255.f : 127.f;
    if (!is_finite(range.below) || !is_finite(range.above)) scale = not_a_number(), least = most = 0.f;
    offset = rounding.affine ? int(least) + 128 : 0;
  }

  // Adding 1.5 * 2^23 rounds half to even, and leaves the integer in the low bits.
  INLINE void store(i8* to, const float (&v)[8]) const {
    unsigned words[2] = {};
    UNROLL for (int i = 0; i < 8; ++i) {
      const float steps = fminf(fmaxf(__fmul_rn(v[i], inverse), least), most);
      words[i / 4] |= unsigned((__float_as_int(__fadd_rn(steps, 12582912.f)) - offset) & 255) << i % 4 * 8;
    }
    *(int2*)to = make_int2(words[0], words[1]);
  }

  INLINE void describe(const Codes& out, i64 index) const {
    out.scales[index] = scale;
    if (out.offsets) out.offsets[index] = offset;
  }
};

// `threads` threads take a row: a whole number of rotations.
KERNEL void transform_rows(const float* x, float* y, int rows, int width, int threads, Transform transform) {
  enter();
  const i64 row = thread_index() / threads;
  const int at = thread_index() % threads * 8, present = row < rows ? width : 0;
  float v[8];
  load_transformed(v, x + row * width, at, present, transform);
  store8(y + row * width + at, v, present - at);
}

// Blocks of 32, 64, 128 or 256, which lie within a warp. `threads` take a row: whole rotations and whole blocks.
KERNEL void round_short_blocks(const float* x, Codes out, int rows, int width, int block, int threads,
                               Transform transform, Rounding rounding) {
  enter();
  const i64 row = thread_index() / threads;
  const int at = thread_index() % threads * 8, blocks = ceil_div(width, block);
  float v[8];
  load_transformed(v, x + row * width, at, row < rows ? width : 0, transform);
  Range range;
  range.include(v);
  range.below = across_lanes(range.below, Largest(), block / 8);
  range.above = across_lanes(range.above, Largest(), block / 8);
  if (row >= rows || at >= blocks * block) return;
  const Grid grid(range, rounding);
  grid.store(out.codes + row * blocks * block + at, v);
  if (at % block == 0) grid.describe(out, row * blocks + at / block);
}

// Blocks of any size, one to a thread block. A transform needs the block to be the whole row.
// The first two rounds stay in registers between finding the range and rounding; any others are loaded again.
KERNEL void __launch_bounds__(1024) round_long_blocks(const float* x, Codes out, int width, int block, int span,
                                                      Transform transform, Rounding rounding) {
  const int blocks = ceil_div(width, block), start = blockIdx.x % blocks * block, size = min(block, width - start);
  const int own = threadIdx.x * 8, step = blockDim.x * 8;
  if (transform.multipliers && blockIdx.x == 0) {
    for (int at = own; at < size; at += step) prefetch(transform.multipliers + at);
  }
  enter();
  const float* from = x + i64(blockIdx.x / blocks) * width + start;
  float first[8], second[8] = {}, later[8];
  load_transformed(first, from, own, size, transform);
  if (step < size) load_transformed(second, from, own + step, size, transform);
  Range range;
  range.include(first);
  range.include(second);
  for (int base = 2 * step; base < size; base += step) {
    load_transformed(later, from, base + own, size, transform);
    range.include(later);
  }
  if (rounding.affine) {
    range = {across_block(range.below, Largest()), across_block(range.above, Largest())};
  } else {
    range = {0.f, across_block(larger(range.below, range.above), Largest())};
  }
  const Grid grid(range, rounding);
  i8* to = out.codes + i64(blockIdx.x) * span;
  if (own < span) grid.store(to + own, first);
  if (own + step < span) grid.store(to + own + step, second);
  for (int base = 2 * step; base < span; base += step) {
    load_transformed(later, from, base + own, size, transform);
    if (base + own < span) grid.store(to + base + own, later);
  }
  if (threadIdx.x == 0) grid.describe(out, blockIdx.x);
}

// `ranges` is [images, parts]: `parts` thread blocks share an image of `size` values.
KERNEL void image_ranges(const float* x, Range* ranges, i64 size, int parts) {
  enter();
  const float* image = x + blockIdx.x / parts * size;
  Range range;
  for (i64 at = (blockIdx.x % parts * blockDim.x + threadIdx.x) * 8; at < size; at += parts * blockDim.x * 8) {
    float v[8];
    load8(v, image + at, size - at < 8 ? int(size - at) : 8);
    range.include(v);
  }
  range = {across_block(range.below, Largest()), across_block(range.above, Largest())};
  if (threadIdx.x == 0) ranges[blockIdx.x] = range;
}

// One scale for each image, which is `runs` runs of `width` channels. There are at most 32 parts.
KERNEL void round_images(const float* x, Codes out, const Range* ranges, int parts, int runs, int width, int span,
                         Rounding rounding) {
  enter();
  const int image = blockIdx.x / parts, lane = threadIdx.x % 32, threads = span / 8;
  const Range own = lane < parts ? ranges[image * parts + lane] : Range();
  const Grid grid({across_lanes(own.below, Largest()), across_lanes(own.above, Largest())}, rounding);
  const int first = blockIdx.x % parts * blockDim.x + threadIdx.x;
  for (i64 i = first; i < i64(runs) * threads; i += parts * blockDim.x) {
    const i64 run = i64(image) * runs + i / threads;
    const int at = i % threads * 8;
    float v[8];
    load8(v, x + run * width + at, width - at);
    grid.store(out.codes + run * span + at, v);
  }
  if (first == 0) grid.describe(out, image);
}
