// What the CPU and the operating system both support.
#pragma once

namespace qk {

struct Cpu {
  bool avx2 = false;  // with FMA and F16C
  bool avx_vnni = false;
  bool avx512 = false;  // F, BW, DQ and VL
  bool avx512_vnni = false;
  bool neon_dot = false;
};

Cpu detect_cpu();

}  // namespace qk
