// Rotary position embedding.
#pragma once

#include "isa/compiler.h"
#include "isa/table.h"

namespace qk {

// Writes `count` cosines and then `count` sines of float32(position * frequency), each times `gain`.
void rotary_turns(int64_t position, const float* frequencies, int64_t count, double gain, float* turns);

// Turns elements i and i + count of a head, in place.
void apply_turns(const float* turns, int64_t count, float* head);

}  // namespace qk
