#ifndef LOSSD_KERNELS_CPU_CPU_BACKEND_H_
#define LOSSD_KERNELS_CPU_CPU_BACKEND_H_

#include <memory>

#include "absl/status/statusor.h"
#include "lossd/kernels/backend.h"

namespace lossd::kernels {

absl::StatusOr<std::unique_ptr<Backend>> OpenCpuBackend();

// The host's memory, or its control group's limit if that is lower.
int64_t HostMemoryBytes();

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CPU_CPU_BACKEND_H_
