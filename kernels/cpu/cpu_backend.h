#ifndef LOSSD_KERNELS_CPU_CPU_BACKEND_H_
#define LOSSD_KERNELS_CPU_CPU_BACKEND_H_

#include <memory>

#include "absl/status/statusor.h"
#include "lossd/kernels/backend.h"

namespace lossd::kernels {

absl::StatusOr<std::unique_ptr<Backend>> OpenCpuBackend();

// Keeps the CPU back end's work from this thread within the process's CPU quota, which OpenMP does
// not know of. $OMP_NUM_THREADS comes first. Only a thread's first call does anything.
void FitThreadsToHost();

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CPU_CPU_BACKEND_H_
