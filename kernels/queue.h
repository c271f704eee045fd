#ifndef LOSSD_KERNELS_QUEUE_H_
#define LOSSD_KERNELS_QUEUE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/kernels/final_norm.h"
#include "lossd/kernels/losses/classes.h"
#include "lossd/kernels/losses/report.h"
#include "lossd/kernels/losses/row.h"
#include "lossd/kernels/losses/row_function.h"
#include "lossd/kernels/losses/spans.h"
#include "lossd/kernels/losses/tape.h"
#include "lossd/kernels/losses/top_tokens.h"
#include "lossd/kernels/operations.h"
#include "lossd/kernels/operators/tensor.h"

namespace lossd::kernels {

// What a plan must know of a device.
struct DeviceTraits {
  std::string description;  // "cpu ..." or "cuda:N ...".
  bool is_cuda = false;
  bool is_hopper = false;  // And Hopper's kernels are to be used.
  bool has_fp8 = false;    // For Precision::kFast.
};

// Operations on one stream of one device, which run in order. It owns no device memory, and leaves
// the thread's current device as it was. No operation takes an empty matrix.
class Queue {
 public:
  // From the device to the host.
  struct Copy {
    const void* from;
    std::span<std::byte> to;
  };

  virtual ~Queue() = default;

  virtual const DeviceTraits& traits() const = 0;

  // `bytes` may be freed once this returns.
  virtual absl::Status Upload(void* device, std::span<const std::byte> bytes) = 0;

  // Waits for the work queued so far, and copies. What `meanwhile` queues keeps the device busy,
  // and is not waited for.
  virtual absl::Status Download(std::span<const Copy> copies,
                                absl::FunctionRef<absl::Status()> meanwhile) = 0;

  // Has `work` call lossd::operators on this stream.
  virtual absl::Status RunOperators(absl::FunctionRef<absl::Status(operators::Device)> work) = 0;

  virtual absl::Status Zero(void* device, int64_t bytes) = 0;
  // Within the device, between matrices of one shape and dtype.
  virtual absl::Status CopyMatrix(const Matrix& from, const Matrix& to) = 0;
  virtual absl::Status Gemm(const GemmArgs& args) = 0;
  virtual absl::Status Score(const RowFunction& function, const ScoreArgs& args) = 0;
  // By Gemm and Score, unless the device can fuse them.
  virtual absl::Status ProjectAndScore(const RowFunction& function, const ProjectArgs& args);
  virtual absl::Status Replay(const RowFunction& function, const ReplayArgs& args) = 0;
  // Both, for a call that has been found to do without logits; see fusion.h.
  virtual absl::Status ProjectAndReplay(const RowFunction& function, const Projection& projection,
                                        const ReplayArgs& args);
  virtual absl::Status Normalize(const NormalizeArgs& args) = 0;
  virtual absl::Status SpreadTail(const SpreadTailArgs& args) = 0;
  virtual absl::Status GatherClasses(const GatherClassesArgs& args) = 0;
  virtual absl::Status SpreadAndScore(const RowFunction& function, const AcrossArgs& args) = 0;
  virtual absl::Status Report(const ReportArgs& args) = 0;
  virtual absl::Status FindPeak(const PeakArgs& args) = 0;
  virtual absl::Status Gather(const GatherArgs& args) = 0;
  virtual absl::Status MeanRow(const MeanRowArgs& args) = 0;
  virtual absl::Status Combine(const CombineArgs& args) = 0;
  virtual absl::Status Rescale(const RescaleArgs& args) = 0;
};

struct QueueOptions {
  int cuda_device = -1;           // Its number, or -1 for the CPU.
  CUstream_st* stream = nullptr;  // Of that device, and the caller's to keep alive.
  // Uses the kernels that run on any card, even where Hopper's would.
  bool portable_kernels = false;
  // Hopper's kernels take no larger clusters than this, or than the device can run.
  int most_cluster_blocks = 16;
};

// Cheap, but for a device's first. FAILED_PRECONDITION, with the reason, if the device cannot be
// used. The CPU's runs each operation at once, in the caller's thread and OpenMP's.
absl::StatusOr<std::unique_ptr<Queue>> OpenQueue(const QueueOptions& options);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_QUEUE_H_
