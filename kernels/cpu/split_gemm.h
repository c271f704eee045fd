// Precision::kFast on the CPU, which has no fp8. It rounds to the GPU's formats, but scales an
// operand by its largest entry where the GPU guesses from a sample. It is no faster than kExact.

#ifndef LOSSD_KERNELS_CPU_SPLIT_GEMM_H_
#define LOSSD_KERNELS_CPU_SPLIT_GEMM_H_

#include <cstdint>

#include "absl/status/status.h"
#include "lossd/kernels/operations.h"
#include "lossd/kernels/split_rows.h"

namespace lossd::kernels {

// Stores one row, of rows.stride values that have been scaled already. Returns the sum of its
// tail before rounding.
float StoreSplitRow(const float* values, const SplitRows& rows, int64_t row);

// For a GEMM with `split`.
absl::Status CpuSplitGemm(const GemmArgs& args);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CPU_SPLIT_GEMM_H_
