// Packing weights into the layout of `Matrix`, and unpacking them.
#include "operands.cuh"

// Plain rows of `width` values, of `bytes` each, into padded blocks. With `gated`, the two halves' rows alternate.
KERNEL void pad_blocks(const char* from, char* to, Matrix w, int bytes, int gated) {
  enter();
  const int stride = w.blocks * w.span, row = blockIdx.x;
  const i64 source = i64(gated ? row / 2 + row % 2 * (gridDim.x / 2) : row) * w.width, target = i64(row) * stride;
  for (int at = threadIdx.x; at < stride; at += blockDim.x) {
    const int column = at / w.span * w.block + at % w.span;
    const bool present = at % w.span < w.block && column < w.width;
    if (bytes == 1) to[target + at] = present ? from[source + column] : 0;
    if (bytes == 2) ((u16*)to)[target + at] = present ? ((const u16*)from)[source + column] : 0;
    if (bytes == 4) ((int*)to)[target + at] = present ? ((const int*)from)[source + column] : 0;
  }
}

// A thread makes one word of eight int4 codes.
KERNEL void pack_int4(const unsigned* codes, unsigned* packed, i64 words) {
  enter();
  const i64 i = thread_index(), low = i / 4 * 8 + i % 4;
  if (i < words) packed[i] = (codes[low] & 0x0f0f0f0fu) | (codes[low + 4] & 0x0f0f0f0fu) << 4;
}

// Four int4 codes, one in the low half of each byte, with their signs extended.
INLINE unsigned extended(unsigned word) { return (word & 0x0f0f0f0fu) | (word & 0x08080808u) * 30; }

KERNEL void unpack_int4(const unsigned* packed, unsigned* codes, i64 words) {
  enter();
  const i64 i = thread_index(), low = i / 4 * 8 + i % 4;
  if (i < words) codes[low] = extended(packed[i]), codes[low + 4] = extended(packed[i] >> 4);
}

INLINE float weight_at(const Matrix& w, i64 row, int column) {
  if (w.format == F32) return ((const float*)w.values)[row * w.stride + column];
  if (w.format == F16) return half_to_float(((const u16*)w.values)[row * w.stride + column]);
  if (w.format == BF16) return __uint_as_float(unsigned(((const u16*)w.values)[row * w.stride + column]) << 16);
  const int block = column / w.block;
  const i64 at = row * w.stride + block * w.span + column % w.block, scale = row * w.blocks + block;
  int code = ((const i8*)w.values)[w.format == INT8 ? at : at / 32 * 16 + at % 16];
  if (w.format == INT4) code = (at % 32 < 16 ? i8(code * 16) : code) >> 4;
  return float(code - (w.zero_points ? w.zero_points[scale] : 0)) * w.scales[scale];
}

// Rows as plain float32: those that `ids` names or, without it, those from `first` on. A bad id gives NaN.
KERNEL void widen_rows(Matrix w, const int* ids, int first, float* y) {
  enter();
  const int row = ids ? ids[blockIdx.x] : first + blockIdx.x;
  for (int column = threadIdx.x; column < w.width; column += blockDim.x) {
    y[i64(blockIdx.x) * w.width + column] = row >= 0 && row < w.rows ? weight_at(w, row, column) : not_a_number();
  }
}

// A thread block adds up one row of int8 codes.
KERNEL void sum_codes(const int* words, int* sums, int length) {
  enter();
  int sum = 0;
  for (int i = threadIdx.x; i < length; i += blockDim.x)
    sum = dot4(words[i64(blockIdx.x) * length + i], FOUR_ONES, sum);
  sum = across_block(sum, Sum());
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// A thread rounds eight values to bfloat16.
KERNEL void narrow(const float* x, u16* y, i64 size) {
  enter();
  const i64 at = thread_index() * 8;
  if (at + 8 > size) {
    for (i64 i = at; i < size; ++i) y[i] = float_to_bfloat(x[i]);
    return;
  }
  float v[8];
  load8(v, x + at, 8);
  const auto pair = [&](int i) { return int(float_to_bfloat(v[i]) | unsigned(float_to_bfloat(v[i + 1])) << 16); };
  *(int4*)(y + at) = make_int4(pair(0), pair(2), pair(4), pair(6));
}

// A thread writes eight values as the sums of three bfloat16 terms each, which is exact. The terms lie `stride` apart.
KERNEL void split_bf16(const float* x, u16* y, i64 size, i64 stride) {
  enter();
  const i64 at = thread_index() * 8;
  if (at >= size) return;
  float v[8];
  load8(v, x + at, size - at < 8 ? int(size - at) : 8);
  const auto take = [&](int i) {
    const unsigned bits = float_to_bfloat(v[i]);
    v[i] -= __uint_as_float(bits << 16);
    return bits;
  };
  const auto pair = [&](int i) { return int(take(i) | take(i + 1) << 16); };
  for (int term = 0; term < 3; ++term) *(int4*)(y + term * stride + at) = make_int4(pair(0), pair(2), pair(4), pair(6));
}
