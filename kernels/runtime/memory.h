// Memory by its lifetime. All of it is aligned to a cache line.
#pragma once

#include <initializer_list>
#include <memory>

#include "isa/table.h"

namespace qk {

using Buffer = std::shared_ptr<uint8_t>;

// Uninitialized bytes for a result or workspace. Freed ones are reused, since fresh pages cost a fault each.
Buffer transient_buffer(int64_t bytes);
// Returns the freed ones to the system.
void free_idle_buffers();

// Zeros for weights, on huge pages where there are any. Dropping it returns them to the system.
Buffer lasting_buffer(int64_t bytes);

// Scratch memory that a task reuses: declare it `thread_local`. What it held is lost when it grows.
class Scratch {
 public:
  template <class T>
  T* get(int64_t count) {
    return reinterpret_cast<T*>(reserve(count * int64_t(sizeof(T))));
  }

 private:
  uint8_t* reserve(int64_t bytes);

  Buffer buffer_;
  int64_t bytes_ = 0;
};

// The product of sizes, refused where one is negative or it passes 2^48.
int64_t checked_product(std::initializer_list<int64_t> sizes);

constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

}  // namespace qk
