#include "isa/dispatch.h"

#include "isa/cpu.h"
#include "runtime/error.h"

namespace qk {

extern const KernelSet kPortable, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kNeonDot;

namespace {

struct Candidate {
  const KernelSet& set;
  bool runnable;
};

std::vector<Candidate> candidates() {
  [[maybe_unused]] const Cpu cpu = detect_cpu();
  return {
#ifdef QK_HAS_portable
      {kPortable, true},
#endif
#ifdef QK_HAS_avx2
      {kAvx2, cpu.avx2},
#endif
#ifdef QK_HAS_avx512
      {kAvx512, cpu.avx512},
#endif
#ifdef QK_HAS_avxvnni
      {kAvxVnni, cpu.avx_vnni},
#endif
#ifdef QK_HAS_avx512vnni
      {kAvx512Vnni, cpu.avx512_vnni},
#endif
#ifdef QK_HAS_neondot
      {kNeonDot, cpu.neon_dot},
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
