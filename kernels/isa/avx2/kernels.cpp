// AVX2.
#include "isa/avx2/vec.h"

#include "isa/generic/float_kernels.h"
#include "isa/generic/x86_dots.h"

namespace qk {

extern const FloatKernels kAvx2Floats = float_kernels();
extern const KernelSet kAvx2{"avx2", &kAvx2Floats, &kInt8, &kInt4, &kSplitInt8};

}  // namespace qk
