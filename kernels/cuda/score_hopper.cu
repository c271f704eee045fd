// The row kernel for Hopper. A cluster of blocks copies one row into its shared memory and makes
// every pass there, so each logit is read from global memory once. Blocks of several clusters share
// a multiprocessor, so that one's copy overlaps the others' arithmetic.

#include <cooperative_groups.h>

#include <cstdlib>
#include <cuda/ptx>
#include <variant>

#include "lossd/kernels/cuda/block_row.cuh"
#include "lossd/kernels/cuda/launchers.h"

namespace lossd::kernels {
namespace {

constexpr int kMostBlocks = 16;
constexpr int kMostSharedBytes = 224 << 10;

// The columns that each of a row's blocks takes.
int ColumnsPerBlock(const ScoreArgs& args, int blocks) {
  return static_cast<int>(RoundUp(CeilDiv(args.stride, blocks), 32));
}

int SharedBytes(const ScoreArgs& args, int blocks) {
  return ColumnsPerBlock(args, blocks) * (args.teacher != nullptr ? 8 : 4);
}

#if __CUDA_ARCH__ >= 900

namespace cg = cooperative_groups;

template <int kWarps>
struct Exchange {
  Partial of_warps[kWarps];
  // Merges take turns with these two. A block can write for merge n + 2 only after all have passed
  // the barrier of merge n + 1, and so have read merge n.
  Partial of_blocks[2][kMostBlocks];
};

template <int kWarps>
class ClusterTeam {
 public:
  __device__ explicit ClusterTeam(Exchange<kWarps>& exchange) : exchange_(exchange) {}

  template <typename Accumulator>
  __device__ __forceinline__ Accumulator Merge(Accumulator mine) {
    const cg::cluster_group cluster = cg::this_cluster();
    const int blocks = cluster.num_blocks();
    const int lane = threadIdx.x % kWarpSize;
    Partial* const of_blocks = exchange_.of_blocks[turn_ ^= 1];

    mine = MergeLanes(mine, kWarpSize);
    if (lane == 0) exchange_.of_warps[threadIdx.x / kWarpSize].template As<Accumulator>() = mine;
    __syncthreads();  // Every warp's partial is written.
    if (threadIdx.x < kWarpSize) {
      mine = MergeLanes(exchange_.of_warps[lane % kWarps].template As<Accumulator>(), kWarps);
      if (lane < blocks) {
        cluster.map_shared_rank(of_blocks, lane)[cluster.block_rank()].As<Accumulator>() = mine;
      }
    }
    cluster.sync();  // Every block's partial has reached every block.
    return MergeLanes(of_blocks[lane & (blocks - 1)].As<Accumulator>(), blocks);
  }

 private:
  Exchange<kWarps>& exchange_;
  int turn_ = 0;
};

#endif

template <int kThreads, typename Function>
__global__ void __launch_bounds__(kThreads, 3)
    ScoreHopperKernel(const Function function, const __grid_constant__ ScoreArgs args,
                      int columns) {
#if __CUDA_ARCH__ >= 900
  namespace ptx = cuda::ptx;
  constexpr int kWarps = kThreads / kWarpSize;
  extern __shared__ __align__(128) float logits[];  // The student's columns, then the teacher's.
  __shared__ Exchange<kWarps> exchange;
  __shared__ uint64_t copied;

  const cg::cluster_group cluster = cg::this_cluster();
  const int64_t index = cg::this_grid().cluster_rank();
  const int first = cluster.block_rank() * columns;
  const int count = max(0, min(columns, args.stride - first));
  if (threadIdx.x == 0) {
    const uint32_t bytes = count * sizeof(float);
    const int64_t offset = index * args.stride + first;
    ptx::mbarrier_init(&copied, 1);
    ptx::fence_proxy_async();  // The copy engine sees the barrier initialised.
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &copied,
                                   Function::kUsesTeacher ? 2 * bytes : bytes);
    const auto copy = [&](float* to, const float* from) {
      ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to, from, bytes, &copied);
    };
    if (count > 0) copy(logits, args.student + offset);
    if (count > 0 && Function::kUsesTeacher) copy(logits + columns, args.teacher + offset);
  }
  const RowInputs in = ReadRowInputs(args, index);
  // No thread waits on `copied` before it is initialised, and no block writes to one not started.
  cluster.sync();
  while (!ptx::mbarrier_try_wait_parity(&copied, 0)) {
  }

  ClusterTeam<kWarps> team(exchange);
  BlockRow<kThreads, Function::kUsesTeacher, ClusterTeam<kWarps>> row(
      args, index, first, count, logits, logits + columns, team);
  const RowStats stats = ScoreRow(function, args, in, row);
  if (cluster.thread_rank() == 0) args.stats[index] = stats;
#endif
}

int Tuning(const char* name, int fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::atoi(value) : fallback;
}

template <int kThreads, typename Function>
cudaError_t Launch(const Function& function, const ScoreArgs& args, cudaStream_t stream) {
  const int kSharedBytesForThreeBlocks = Tuning("LOSSD_SHARED", 76) << 10;
  int blocks = 1;
  while (blocks < kMostBlocks && SharedBytes(args, blocks) > kSharedBytesForThreeBlocks)
    blocks *= 2;

  const auto kernel = ScoreHopperKernel<kThreads, Function>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension,
                                 .val = {.clusterDim = {static_cast<unsigned>(blocks), 1, 1}}};
  const cudaLaunchConfig_t config = {
      .gridDim = dim3(args.rows * blocks),
      .blockDim = dim3(kThreads),
      .dynamicSmemBytes = static_cast<size_t>(SharedBytes(args, blocks)),
      .stream = stream,
      .attrs = &cluster,
      .numAttrs = 1};
  cudaLaunchKernelEx(&config, kernel, function, args, ColumnsPerBlock(args, blocks));
  return cudaGetLastError();
}

}  // namespace

bool FitsCluster(const ScoreArgs& args) {
  return SharedBytes(args, kMostBlocks) <= kMostSharedBytes;
}

cudaError_t ScoreHopper(const RowFunction& function, const ScoreArgs& args, cudaStream_t stream) {
  return std::visit(
      [&](const auto& chosen) {
        return Tuning("LOSSD_THREADS", 256) == 128 ? Launch<128>(chosen, args, stream)
                                                   : Launch<256>(chosen, args, stream);
      },
      function);
}

}  // namespace lossd::kernels
