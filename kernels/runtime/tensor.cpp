#include "runtime/tensor.h"

#include <functional>
#include <utility>

namespace qk {
namespace {

struct Traits {
  const char* name;
  int64_t bytes;
};

constexpr Traits kTraits[] = {{"float32", 4}, {"int32", 4},    {"float64", 8},
                              {"float16", 2}, {"bfloat16", 2}, {"int8", 1}};

}  // namespace

int64_t item_bytes(Dtype dtype) { return kTraits[int(dtype)].bytes; }

Tensor Tensor::empty(Shape shape, Dtype dtype) {
  Tensor tensor{nullptr, dtype, std::move(shape)};
  tensor.data = transient_buffer(tensor.size() * item_bytes(dtype));
  return tensor;
}

int64_t Tensor::size() const {
  int64_t count = 1;
  for (const int64_t extent : shape) count = checked_product({count, extent});
  return count;
}

bool Tensor::overlaps(const Tensor& other) const {
  const auto before = [](const Tensor& a, const Tensor& b) {
    return std::less_equal<>()(a.as<char>() + a.size() * item_bytes(a.dtype), b.as<char>());
  };
  return !before(*this, other) && !before(other, *this);
}

const Tensor& Tensor::expect(Dtype wanted) const {
  require(dtype == wanted, "Expected a tensor of ", kTraits[int(wanted)].name, ", not ", kTraits[int(dtype)].name, ".");
  return *this;
}

const Tensor& Tensor::expect(Dtype wanted, const Shape& wanted_shape) const {
  require(shape == wanted_shape, "Expected a tensor of shape ", wanted_shape, ", not ", shape, ".");
  return expect(wanted);
}

const Tensor& Tensor::expect_rank(Dtype wanted, int64_t wanted_rank) const {
  require(rank() == wanted_rank, "Expected a tensor with ", wanted_rank, " axes, not shape ", shape, ".");
  return expect(wanted);
}

const Tensor& Tensor::expect_rows(int64_t width) const {
  require(rank() == 2 && shape[1] == width, "This layer takes rows of ", width, " values, not shape ", shape, ".");
  return expect(Dtype::f32);
}

}  // namespace qk
