#ifndef LOSSD_KERNELS_CUDA_TRANSFERS_H_
#define LOSSD_KERNELS_CUDA_TRANSFERS_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "lossd/kernels/cuda/handles.h"
#include "lossd/kernels/matrix.h"

namespace lossd::kernels {

// Copies to and from the device through a fixed pool of pinned buffers, on streams of its own, so
// that they overlap each other and the kernels. Thread-safe; each copy blocks its caller.
class Transfers : public std::enable_shared_from_this<Transfers> {
 public:
  static absl::StatusOr<std::shared_ptr<Transfers>> Create();

  absl::Status Write(void* device, const absl::Cord& bytes);

  // While the pool is at least half free, the result is a pinned buffer itself, with no copy.
  absl::StatusOr<absl::Cord> Read(const void* device, int64_t bytes);

  // Within the device.
  absl::Status Copy(const Matrix& from, const Matrix& to);

 private:
  struct Stage {
    char* data;
    Event copied;
  };

  Stage* Acquire() ABSL_LOCKS_EXCLUDED(mu_);
  void Release(Stage* stage) ABSL_LOCKS_EXCLUDED(mu_);
  bool CanLend() ABSL_LOCKS_EXCLUDED(mu_);
  // Waits for the copies just queued on `stream`, unless queueing them ended in `error`.
  static absl::Status Await(cudaError_t error, const Stage& stage, const Stream& stream);

  Owned<void*, cudaFreeHost> pinned_;
  std::vector<Stage> stages_;
  Stream to_device_;
  Stream to_host_;
  absl::Mutex mu_;
  std::vector<Stage*> free_ ABSL_GUARDED_BY(mu_);
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_TRANSFERS_H_
