// A pattern of cache lines, which tiles prefetch from one place after another as a `Scattered`.
#pragma once

#include <algorithm>

#include "isa/table.h"
#include "runtime/memory.h"

namespace qk {

class FetchList {
 public:
  // Both arguments count floats. What does not fit is left out.
  void add(int64_t offset, int64_t floats) {
    constexpr int64_t kLineFloats = kCacheLine / sizeof(float);
    const int64_t lines = std::min(ceil_div(floats, kLineFloats), kMost - count_);
    for (int64_t line = 0; line < lines; ++line)
      offsets_[count_ + line] = (offset + line * kLineFloats) * sizeof(float);
    count_ += lines;
  }
  void clear() { count_ = 0; }

  // Spread over so many chunks. It prefetches nothing until it is aimed.
  Scattered over(int64_t chunks) const {
    return {0, offsets_ + count_, offsets_ + count_, ceil_div(count_, std::max<int64_t>(chunks, 1))};
  }
  void aim(Scattered& lines, const void* base) const {
    lines.base = reinterpret_cast<std::uintptr_t>(base);
    lines.next = offsets_;
  }

 private:
  static constexpr int64_t kMost = 256;

  int64_t count_ = 0;
  std::uintptr_t offsets_[kMost];
};

}  // namespace qk
