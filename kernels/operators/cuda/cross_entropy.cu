// The gradient takes a second pass over each row. A block keeps the start of its row in shared
// memory for that, and finds much of the rest still in the L2 cache. Keeping it made bf16 rows of
// 128,256 an eighth faster on an H200.

#include "lossd/kernels/operators/cuda/loss_kernels.cuh"
#include "lossd/kernels/operators/formulas/cross_entropy.h"

namespace lossd::operators::gpu {
namespace {

// Of a block's shared memory, what the merges and the driver take.
constexpr int kOtherSharedBytes = 4 << 10;

}  // namespace

absl::Status Run(cudaStream_t stream, const CrossEntropyLaunch& launch) {
  int device = 0;
  int shared_bytes = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);

  const bool two_passes = launch.grad.data != nullptr || launch.smoothing != 0;
  const int threads = ThreadsFor(launch, two_passes ? kMaxThreads : kMaxThreads / 4);
  const int64_t share = shared_bytes / (kMaxThreads / threads) - kOtherSharedBytes;
  const int64_t row_bytes = launch.vocab * SizeOf(launch.student.dtype);
  const int kept_bytes = two_passes ? std::max<int64_t>(0, std::min(share, row_bytes)) : 0;
  return WithRowOf(launch, [&](const auto& score) {
    return RunLoss(stream, score, launch, threads, kept_bytes, shared_bytes - kOtherSharedBytes);
  });
}

absl::Status Run(cudaStream_t stream, std::span<const int64_t> from, int64_t* to_host) {
  if (from.empty()) return absl::OkStatus();
  cudaError_t error =
      cudaMemcpyAsync(to_host, from.data(), from.size_bytes(), cudaMemcpyDeviceToHost, stream);
  if (error == cudaSuccess) error = cudaStreamSynchronize(stream);
  return kernels::ToStatus(error, "reading the labels");
}

}  // namespace lossd::operators::gpu
