// Which kernel sets this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "isa/table.h"

namespace qk {

// Their names, slowest first.
std::vector<std::string> runnable_kernel_sets();

// Refuses a set that was not built, or that the CPU lacks.
const KernelSet& kernel_set(const std::string& name);

}  // namespace qk
