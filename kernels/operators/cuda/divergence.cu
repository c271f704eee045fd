#include "lossd/kernels/operators/cuda/loss_kernels.cuh"
#include "lossd/kernels/operators/formulas/divergence.h"

namespace lossd::operators::gpu {

absl::Status Run(cudaStream_t stream, const DivergenceLaunch& launch, const Measure& measure) {
  return WithRowOf(measure, [&](const auto& score) {
    return RunLoss(stream, score, launch, ThreadsFor(launch, kMaxThreads / 2));
  });
}

}  // namespace lossd::operators::gpu
