#ifndef LOSSD_KERNELS_CUDA_CUDA_BACKEND_H_
#define LOSSD_KERNELS_CUDA_CUDA_BACKEND_H_

#include <memory>

#include "absl/status/statusor.h"
#include "lossd/kernels/backend.h"

namespace lossd::kernels {

// FAILED_PRECONDITION, with the reason, if that GPU cannot be used.
absl::StatusOr<std::unique_ptr<Backend>> OpenCudaBackend(int index, bool portable_kernels);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_CUDA_BACKEND_H_
