// The ways into the CUDA back end. They fail with FAILED_PRECONDITION if it cannot be used.

#ifndef LOSSD_KERNELS_CUDA_OPEN_H_
#define LOSSD_KERNELS_CUDA_OPEN_H_

#include <memory>

#include "absl/status/statusor.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/queue.h"

namespace lossd::kernels {

#ifdef LOSSD_WITH_CUDA

absl::StatusOr<std::unique_ptr<Queue>> OpenCudaQueue(const QueueOptions& options);
absl::StatusOr<std::unique_ptr<Backend>> OpenCudaBackend(int index, bool portable_kernels);

#else

inline absl::StatusOr<std::unique_ptr<Queue>> OpenCudaQueue(const QueueOptions& /*options*/) {
  return absl::FailedPreconditionError(
      "this build has no CUDA support; build again where nvcc is on the PATH");
}

inline absl::StatusOr<std::unique_ptr<Backend>> OpenCudaBackend(int /*index*/, bool /*portable*/) {
  return OpenCudaQueue({}).status();
}

#endif

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_OPEN_H_
