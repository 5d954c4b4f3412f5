// AVX-512 without VNNI.
#include "isa/avx512/vec.h"

#include "isa/generic/float_kernels.h"
#include "isa/generic/x86_dots.h"

namespace qk {

extern const FloatKernels kAvx512Floats = float_kernels();
extern const KernelSet kAvx512{"avx512", &kAvx512Floats, &kInt8, &kInt4, &kSplitInt8};

}  // namespace qk
