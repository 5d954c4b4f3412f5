#include "runtime/error.h"

namespace qk {

std::string describe(const char* text) { return text; }
std::string describe(const std::string& text) { return text; }
std::string describe(std::int64_t number) { return std::to_string(number); }

std::string describe(const std::vector<std::int64_t>& shape) {
  std::string sizes;
  for (const std::int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + describe(size);
  return "[" + sizes + "]";
}

}  // namespace qk
