// Where a matmul's output goes, and the residual that is added to it.
#pragma once

#include <atomic>

#include "isa/table.h"

namespace qk {

struct Stretch {
  const void* start;
  int64_t bytes;
};

// All pointers are at the first row and at output 0.
struct Destination {
  Destination from(int64_t values) const {
    const auto later = [=](auto* pointer) { return pointer ? pointer + values : nullptr; };
    const EpilogueCodes later_codes{later(codes.residual), later(codes.out), codes.residual_scale, codes.out_scale};
    return {later(out), later(residual), stride, activation, nullptr, later_codes, not_finite};
  }

  // The memory of so many values. A residual that is overwritten in place has none of its own.
  Stretch written(int64_t values) const { return codes.out ? Stretch{codes.out, values} : Stretch{out, 4 * values}; }
  Stretch added(int64_t values) const {
    if (codes.residual) return {codes.residual, values};
    return {residual, residual && residual != out ? 4 * values : 0};
  }

  float* out;             // null where `codes` has it
  const float* residual;  // may be null
  int64_t stride;
  Activation activation;
  float* extremes = nullptr;  // where given, kExtremeFloats zeros for each group, to become its Epilogue's
  EpilogueCodes codes{};
  std::atomic<bool>* not_finite = nullptr;  // set where int8 codes cannot hold the output
};

}  // namespace qk
