// IEEE half precision without hardware support. Each file gets its own copy, compiled for its own instruction set.
#pragma once

#include <cstring>

#include "isa/table.h"

namespace qk {

static inline float half_to_float(uint16_t half) {
  const uint32_t size = half & 0x7FFFu;
  float value = float(size) * 0x1p-24f;
  if (size >= 0x400) {
    const uint32_t bits = (size << 13) + ((size >= 0x7C00 ? 224u : 112u) << 23);
    std::memcpy(&value, &bits, sizeof value);
  }
  return half & 0x8000 ? -value : value;
}

}  // namespace qk
