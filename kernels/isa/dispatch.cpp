#include "isa/dispatch.h"

#include "isa/cpu.h"
#include "runtime/error.h"

namespace qk {

extern const KernelSet kPortable, kAvx2, kAvx512, kAvx512Vnni;

namespace {

struct Candidate {
  const KernelSet& set;
  bool runnable;
};

std::vector<Candidate> candidates() {
  [[maybe_unused]] const Cpu cpu = detect_cpu();
  return {
      {kPortable, true},
#ifdef QK_X86
      {kAvx2, cpu.avx2},
      {kAvx512, cpu.avx512},
      {kAvx512Vnni, cpu.avx512_vnni},
#endif
  };
}

}  // namespace

std::vector<std::string> runnable_kernel_sets() {
  std::vector<std::string> names;
  for (const Candidate& candidate : candidates()) {
    if (candidate.runnable) names.emplace_back(candidate.set.name);
  }
  return names;
}

const KernelSet& kernel_set(const std::string& name) {
  for (const Candidate& candidate : candidates()) {
    if (candidate.runnable && name == candidate.set.name) return candidate.set;
  }
  refuse("This CPU cannot run kernels named '", name, "'.");
}

}  // namespace qk
