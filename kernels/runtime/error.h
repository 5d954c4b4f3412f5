// Refusing bad input. Python sees an InputError.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "isa/compiler.h"

namespace qk {

struct BadInput : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::string describe(const char* text);
std::string describe(const std::string& text);
std::string describe(std::int64_t number);
std::string describe(const std::vector<std::int64_t>& shape);

// The message is the parts in a row: text, whole numbers and shapes.
template <class... Parts>
[[noreturn]] QK_NOINLINE void refuse(const Parts&... parts) {
  std::string message;
  ((message += describe(parts)), ...);
  throw BadInput(message);
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) refuse(parts...);
}

// Returns the index, so that a value which another thread could change is read once.
inline std::int64_t checked_index(std::int64_t index, std::int64_t size, const char* what) {
  require(0 <= index && index < size, what, " ", index, " is outside the range 0 to ", size - 1, ".");
  return index;
}

}  // namespace qk
