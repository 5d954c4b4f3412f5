// Where each sequence lies among the rows of a tensor.
#pragma once

#include <vector>

#include "runtime/tensor.h"

namespace qk {

// A copy of `offsets`, which must rise from 0 to `tokens`.
inline std::vector<int64_t> read_offsets(const Tensor& offsets, int64_t tokens) {
  std::vector<int64_t> copy(offsets.ints(), offsets.ints() + offsets.size());
  bool covering = !copy.empty() && copy.front() == 0 && copy.back() == tokens;
  for (size_t index = 1; index < copy.size(); ++index) covering = covering && copy[index - 1] < copy[index];
  require(covering, "The sequences do not cover these ", tokens, " tokens.");
  return copy;
}

}  // namespace qk
