// GPTQ's recurrence over one lazy batch of weight columns, for a format of consecutive integers.
#include "common.cuh"

// A thread takes one of `count` outputs through all `size` columns. `factors` is [size, size], and the other arrays are
// [size, count]. A row of `errors` holds its target until it is rounded. `zero_points` may be null.
KERNEL void round_columns(float* errors, const float* factors, const signed char* zero_points, float* values,
                          float* compensated, i64 size, i64 count, i64 least, i64 most) {
  enter();
  const i64 output = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (output >= count) return;
  const float zero = zero_points ? zero_points[output] : 0;
  for (i64 column = 0; column < size; ++column, factors += size) {
    float sum = 0;
    for (i64 earlier = 0; earlier <= column; ++earlier) sum += factors[earlier] * errors[earlier * count + output];
    const float value = fminf(fmaxf(rintf(sum), least - zero), most - zero);
    const i64 at = column * count + output;
    compensated[at] = sum;
    values[at] = value;
    errors[at] -= value;
  }
}
