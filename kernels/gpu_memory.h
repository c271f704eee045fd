// What a client of a server needs of a GPU on which the caller's tensors lie.

#ifndef LOSSD_KERNELS_GPU_MEMORY_H_
#define LOSSD_KERNELS_GPU_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/api/digest.h"

struct CUstream_st;

namespace lossd::kernels {

// Each queues its work on the caller's stream of that GPU, and does not wait. Thread-safe.
// FAILED_PRECONDITION in a build without CUDA.
struct GpuStream {
  // Blocks until the work before it has run.
  using Mark = std::function<absl::Status()>;

  // False if this build, the driver or the GPU rules the rest out.
  bool IsUsable() const;

  // Between the GPU and pinned host memory, either way.
  absl::Status Copy(void* to, const void* from, int64_t bytes) const;

  absl::StatusOr<Mark> MakeMark() const;

  // Both are on the GPU.
  absl::Status Hash(std::span<const std::byte> bytes, Digest* out) const;

  int device = 0;
  CUstream_st* stream = nullptr;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_GPU_MEMORY_H_
