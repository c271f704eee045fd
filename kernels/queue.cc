#include "lossd/kernels/queue.h"

#include "absl/status/status_macros.h"
#include "lossd/kernels/cpu/cpu_queue.h"
#include "lossd/kernels/cuda/open.h"

namespace lossd::kernels {

absl::Status Queue::ProjectAndScore(const RowFunction& function, const ProjectArgs& args) {
  const ScoreArgs& score = args.score;
  if (score.teacher != nullptr) {
    ABSL_RETURN_IF_ERROR(Gemm(ToGemm(args.teacher, score.teacher, score.stride, args.scratch)));
  }
  ABSL_RETURN_IF_ERROR(Gemm(ToGemm(args.student, score.student, score.stride, args.scratch)));
  return Score(function, score);
}

absl::Status Queue::ProjectAndReplay(const RowFunction& /*function*/,
                                     const Projection& /*projection*/, const ReplayArgs& /*args*/) {
  return absl::InternalError("this device cannot do without logits");
}

absl::StatusOr<std::unique_ptr<Queue>> OpenQueue(const QueueOptions& options) {
  return options.cuda_device < 0 ? OpenCpuQueue() : OpenCudaQueue(options);
}

}  // namespace lossd::kernels
