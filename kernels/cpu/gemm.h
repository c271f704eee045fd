#ifndef LOSSD_KERNELS_CPU_GEMM_H_
#define LOSSD_KERNELS_CPU_GEMM_H_

#include "absl/status/status.h"
#include "lossd/kernels/operations.h"

namespace lossd::kernels {

// On all of OpenMP's threads.
absl::Status CpuGemm(const GemmArgs& args);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CPU_GEMM_H_
