#ifndef LOSSD_KERNELS_CUDA_BLOCK_TEAM_CUH_
#define LOSSD_KERNELS_CUDA_BLOCK_TEAM_CUH_

#include "lossd/kernels/cuda/block_row.cuh"

namespace lossd::kernels {

// Merges accumulators over one block. Each merge is also a barrier.
template <int kThreads>
class BlockTeam {
 public:
  static constexpr int kWarps = kThreads / kWarpSize;

  // `of_warps` is [kWarps], in shared memory.
  __device__ explicit BlockTeam(Partial* of_warps) : of_warps_(of_warps) {}

  template <typename Accumulator>
  __device__ Accumulator Merge(Accumulator mine) {
    const int lane = threadIdx.x % kWarpSize;
    mine = MergeLanes(mine, kWarpSize);
    __syncthreads();  // The previous merge's partials have been read.
    if (lane == 0) of_warps_[threadIdx.x / kWarpSize].As<Accumulator>() = mine;
    __syncthreads();  // Every warp's partial is written.
    return MergeLanes(of_warps_[lane % kWarps].As<Accumulator>(), kWarps);
  }

  template <typename Accumulator>
  __device__ Accumulator MergeLast(Accumulator mine) {
    return Merge(mine);
  }

 private:
  Partial* of_warps_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_BLOCK_TEAM_CUH_
