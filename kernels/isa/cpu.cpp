#include "isa/cpu.h"

#include <cstdint>

#if defined(QK_X86) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(QK_X86)
#include <cpuid.h>
#elif defined(QK_ARM) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(QK_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(QK_ARM) && defined(_WIN32)
#include <windows.h>
#endif

namespace qk {

#ifdef QK_X86
namespace {

struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
};

Leaf cpuid(unsigned leaf, unsigned subleaf) {
  Leaf found;
#ifdef _MSC_VER
  int words[4];
  __cpuid(words, 0);
  if (leaf > unsigned(words[0])) return found;
  __cpuidex(words, int(leaf), int(subleaf));
  found = {unsigned(words[0]), unsigned(words[1]), unsigned(words[2]), unsigned(words[3])};
#else
  __get_cpuid_count(leaf, subleaf, &found.a, &found.b, &found.c, &found.d);
#endif
  return found;
}

// The kinds of register that the operating system saves.
unsigned saved_state() {
#ifdef _MSC_VER
  return unsigned(_xgetbv(0));
#else
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

template <class... Bits>
bool has(unsigned word, Bits... bits) {
  return ((word >> bits & 1) && ...);
}

}  // namespace

Cpu detect_cpu() {
  const Leaf basic = cpuid(1, 0), extended = cpuid(7, 0);
  const unsigned state = has(basic.c, /*OSXSAVE*/ 27) ? saved_state() : 0;
  Cpu cpu;
  cpu.avx2 = has(state, 1, 2) && has(basic.c, /*FMA*/ 12, /*AVX*/ 28, /*F16C*/ 29) && has(extended.b, /*AVX2*/ 5);
  cpu.avx_vnni = cpu.avx2 && extended.a >= 1 && has(cpuid(7, 1).a, 4);
  cpu.avx512 = cpu.avx2 && has(state, 5, 6, 7) && has(extended.b, /*F*/ 16, /*DQ*/ 17, /*BW*/ 30, /*VL*/ 31);
  cpu.avx512_vnni = cpu.avx512 && has(extended.c, 11);
#ifdef QK_SIMULATED
  cpu.avx_vnni = cpu.avx512 = cpu.avx512_vnni = cpu.avx2;
#endif
  return cpu;
}
#else
Cpu detect_cpu() {
  Cpu cpu;
#if defined(QK_ARM) && defined(__linux__)
  cpu.neon_dot = getauxval(AT_HWCAP) >> /*ASIMDDP*/ 20 & 1;
#elif defined(QK_ARM) && defined(__APPLE__)
  int found = 0;
  size_t size = sizeof found;
  cpu.neon_dot = sysctlbyname("hw.optional.arm.FEAT_DotProd", &found, &size, nullptr, 0) == 0 && found;
#elif defined(QK_ARM) && defined(_WIN32)
  cpu.neon_dot = IsProcessorFeaturePresent(/*PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE*/ 43);
#endif
  return cpu;
}
#endif

}  // namespace qk
