// A loss is three launches: one block counts, a block scores each row, and one block sums.

#ifndef LOSSD_KERNELS_OPERATORS_CUDA_LOSS_KERNELS_CUH_
#define LOSSD_KERNELS_OPERATORS_CUDA_LOSS_KERNELS_CUH_

#include <algorithm>
#include <bit>

#include "lossd/kernels/cuda/handles.h"
#include "lossd/kernels/operators/cuda/team.cuh"
#include "lossd/kernels/operators/formulas/totals.h"

namespace lossd::operators::gpu {

template <typename Launch>
__global__ void __launch_bounds__(kMaxThreads) CountKernel(const Launch args) {
  Block block;
  CountRows(args, block);
}

template <typename Packs, typename Row, typename Launch>
__global__ void __launch_bounds__(kMaxThreads)
    RowKernel(const Row score, const __grid_constant__ Launch args, int kept_packs) {
  extern __shared__ uint4 kept[];
  Team<Packs> team(kept, kept_packs);
  const RowLoss result = score(args, blockIdx.x, team);
  if (team.leads()) args.per_row[blockIdx.x] = result;
}

template <typename Launch>
__global__ void __launch_bounds__(kMaxThreads) SumKernel(const Launch args, bool has_predictions) {
  Block block;
  SumRows(args, has_predictions, block);
}

// A power of two, with which each thread has some 32 packs of a row.
inline int ThreadsFor(const LossRows& args, int most) {
  const uint64_t packs = CeilDiv(args.vocab * SizeOf(args.student.dtype), 16);
  return std::clamp<int>(std::bit_ceil(packs / 32), kWarpSize, most);
}

// A block keeps `kept_bytes` of its row, of the `most_kept_bytes` that any launch on this device
// may.
template <typename Row, typename Launch>
absl::Status RunLoss(cudaStream_t stream, const Row& score, const Launch& args, int threads,
                     int kept_bytes = 0, int most_kept_bytes = 0) {
  CountKernel<<<1, kMaxThreads, 0, stream>>>(args);
  if (args.rows > 0) {
    WithPacks(args.student.dtype, [&](auto packs) {
      const auto kernel = RowKernel<decltype(packs), Row, Launch>;
      if (kept_bytes > 0) {
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_kept_bytes);
      }
      kernel<<<args.rows, threads, kept_bytes, stream>>>(score, args, kept_bytes / 16);
    });
  }
  SumKernel<<<1, kMaxThreads, 0, stream>>>(args, Row::kHasPredictions);
  return kernels::ToStatus(cudaGetLastError(), "launching a loss");
}

}  // namespace lossd::operators::gpu

#endif  // LOSSD_KERNELS_OPERATORS_CUDA_LOSS_KERNELS_CUH_
