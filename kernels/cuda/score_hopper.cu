// The row kernel for Hopper. A cluster of blocks copies one row into its shared memory and makes
// every pass there, so each logit is read from global memory once. Blocks of several clusters share
// a multiprocessor, so that one's copy overlaps the others' arithmetic. Keeping clusters resident
// from row to row, and prefetching the next row into L2, each measured no faster.

#include <cooperative_groups.h>

#include <cuda/ptx>
#include <type_traits>
#include <variant>

#include "lossd/kernels/cuda/block_row.cuh"
#include "lossd/kernels/cuda/launchers.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxBlocks = 16;
constexpr int kWarps = kThreads / kWarpSize;
// With this, three blocks fit a multiprocessor. It is just enough for two rows of 152,064 logits.
constexpr int kSharedBytesOfThree = 76'672;
constexpr int kPartials = kWarps + 2 * kMaxBlocks;
constexpr int kMaxSharedBytes = 226 << 10;

// The columns that each of a row's blocks takes.
int ColumnsPerBlock(const ScoreArgs& args, int blocks) {
  return static_cast<int>(RoundUp(CeilDiv(args.stride, blocks), 32));
}

// The size of a partial, in units of 16 bytes. Only the two softmaxes together need more than one.
constexpr int QuadsPerPartial(const ScoreArgs& args) {
  return args.teacher != nullptr && args.student_softmax == nullptr ? 2 : 1;
}

int SharedBytes(const ScoreArgs& args, int blocks) {
  return ColumnsPerBlock(args, blocks) * (args.teacher != nullptr ? 8 : 4) +
         kPartials * QuadsPerPartial(args) * 16;
}

#if __CUDA_ARCH__ == 900

namespace cg = cooperative_groups;
namespace ptx = cuda::ptx;

// Counts the bytes of asynchronous writes to this block's shared memory, one batch after another.
struct Arrival {
  uint64_t barrier;

  __device__ void Init() { ptx::mbarrier_init(&barrier, 1); }

  // By one thread, before or after the bytes come. Waiters then see its earlier writes too.
  __device__ void Expect(uint32_t bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier,
                                   bytes);
  }

  __device__ void Wait(int batch) {
    while (
        !ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, &barrier, batch & 1)) {
    }
  }
};

struct Exchange {
  Arrival arrivals[2];
  Partial total;
};

// Blocks send each other their partials by asynchronous stores. A cluster barrier would do, but it
// includes a memory fence over the whole device, and made the kernel 13% slower. A block waits
// for all that it is sent, so none is sent anything once it has gone.
class ClusterTeam {
 public:
  // `partials` has room for kPartials.
  __device__ ClusterTeam(Exchange& exchange, float4* partials, int quads_per_partial)
      : exchange_(exchange), partials_(partials), quads_per_partial_(quads_per_partial) {}

  // The other blocks do not wait for it, and make room for the next row.
  template <typename Accumulator>
  __device__ __forceinline__ Accumulator MergeLast(Accumulator mine) {
    return Merge</*kForAll=*/false>(mine);
  }

  template <bool kForAll = true, typename Accumulator>
  __device__ __forceinline__ Accumulator Merge(Accumulator mine) {
    constexpr int kQuads = (sizeof(Accumulator) + 15) / 16;
    static_assert(kQuads == 1 || std::is_same_v<Accumulator, ExpSumPair<float>>);
    const cg::cluster_group cluster = cg::this_cluster();
    const int blocks = cluster.num_blocks();
    const int lane = threadIdx.x % kWarpSize;
    const auto of_warp = [&](int warp) -> Accumulator& {
      return *reinterpret_cast<Accumulator*>(partials_ + warp * quads_per_partial_);
    };
    // Merges take turns with two sets of these. A block can send for merge n + 2 only once it has
    // every block's partial of merge n + 1, which each sends after it has read merge n.
    const auto of_block = [&](int block) -> Accumulator& {
      return of_warp(kWarps + merges_ % 2 * kMaxBlocks + block);
    };
    Arrival& arrival = exchange_.arrivals[merges_ % 2];

    if (merges_ == 0) ptx::barrier_cluster_wait();  // Every block has initialised its barriers.
    mine = MergeLanes(mine, kWarpSize);
    if (lane == 0) of_warp(threadIdx.x / kWarpSize) = mine;
    __syncthreads();  // Every warp's partial is written.
    if (threadIdx.x < kWarpSize) {
      mine = MergeLanes(of_warp(lane % kWarps), kWarps);
      int32_t quads[kQuads][4] = {};
      memcpy(quads, &mine, sizeof(mine));
      const int rank = cluster.block_rank();
      if (lane == rank) {
        of_block(rank) = mine;
      } else if (lane < (kForAll ? blocks : 1)) {
        auto* to = reinterpret_cast<int32_t*>(cluster.map_shared_rank(&of_block(rank), lane));
        for (int i = 0; i < kQuads; ++i) {
          ptx::st_async(to + 4 * i, quads[i], cluster.map_shared_rank(&arrival.barrier, lane));
        }
      }
      if (!kForAll && rank != 0) return mine;
      if (lane == rank) arrival.Expect((blocks - 1) * sizeof(quads));
      __syncwarp();  // The block's own partial is written.
      arrival.Wait(merges_ / 2);
      mine = MergeLanes(of_block(lane & (blocks - 1)), blocks);
      if (lane == 0) exchange_.total.As<Accumulator>() = mine;
    }
    if (!kForAll) return mine;
    ++merges_;
    __syncthreads();  // The total is written, and the warps' partials may be overwritten.
    return exchange_.total.As<Accumulator>();
  }

 private:
  Exchange& exchange_;
  float4* partials_;
  int quads_per_partial_;
  int merges_ = 0;
};

#endif

template <typename Function>
__global__ void __launch_bounds__(kThreads, 3)
    ScoreHopperKernel(const Function function, const __grid_constant__ ScoreArgs args,
                      int columns) {
#if __CUDA_ARCH__ == 900
  extern __shared__ __align__(16) float logits[];  // The student's, the teacher's, the partials.
  __shared__ Exchange exchange;
  __shared__ Arrival copied;

  const cg::cluster_group cluster = cg::this_cluster();
  const int64_t index = cg::this_grid().cluster_rank();
  const int first = cluster.block_rank() * columns;
  const int count = max(0, min(columns, args.stride - first));
  if (threadIdx.x == 0) {
    for (Arrival* arrival : {&copied, &exchange.arrivals[0], &exchange.arrivals[1]})
      arrival->Init();
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    const uint32_t bytes = count * sizeof(float);
    const auto copy = [&](float* to, const float* rows) {
      ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to,
                         rows + index * args.stride + first, bytes, &copied.barrier);
    };
    copied.Expect(Function::kUsesTeacher ? 2 * bytes : bytes);
    if (count > 0) copy(logits, args.student);
    if (count > 0 && Function::kUsesTeacher) copy(logits + columns, args.teacher);
  }
  __syncthreads();  // This block's barriers are initialised.
  ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  const RowInputs in = ReadRowInputs(args, index);
  copied.Wait(0);

  float* const end = logits + (Function::kUsesTeacher ? 2 : 1) * columns;
  ClusterTeam team(exchange, reinterpret_cast<float4*>(end), QuadsPerPartial(args));
  BlockRow<kThreads, Function::kUsesTeacher, ClusterTeam> row(args, index, first, count, logits,
                                                              logits + columns, team);
  ScoreRow(function, args, index, in, row, cluster.thread_rank() == 0);
#endif
}

// Has `use` launch the kernel, or ask about it, with a cluster of that many blocks for each row.
template <typename Function>
void WithClusters(int64_t rows, int blocks, int shared_bytes, cudaStream_t stream, auto use) {
  const auto kernel = ScoreHopperKernel<Function>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension,
                                 .val = {.clusterDim = {static_cast<unsigned>(blocks), 1, 1}}};
  use(kernel, cudaLaunchConfig_t{.gridDim = dim3(rows * blocks),
                                 .blockDim = dim3(kThreads),
                                 .dynamicSmemBytes = static_cast<size_t>(shared_bytes),
                                 .stream = stream,
                                 .attrs = &cluster,
                                 .numAttrs = 1});
}

}  // namespace

int LargestCluster() {
  for (int blocks = kMaxBlocks; blocks > 0; blocks /= 2) {
    // With the most shared memory a block fills a multiprocessor, whatever its function.
    int clusters = 0;
    const auto ask = [&](auto kernel, const cudaLaunchConfig_t& config) {
      cudaOccupancyMaxActiveClusters(&clusters, kernel, &config);
    };
    WithClusters<LogProbRow>(1, blocks, kMaxSharedBytes, nullptr, ask);
    if (cudaGetLastError() == cudaSuccess && clusters > 0) return blocks;
  }
  return 0;
}

bool FitsCluster(const ScoreArgs& args, const Hopper& device) {
  return SharedBytes(args, device.cluster_blocks) <= kMaxSharedBytes;
}

cudaError_t ScoreHopper(const RowFunction& function, const ScoreArgs& args, const Hopper& device,
                        cudaStream_t stream) {
  int blocks = 1;
  while (blocks < device.cluster_blocks && SharedBytes(args, blocks) > kSharedBytesOfThree) {
    blocks *= 2;
  }
  ClearSplitRows(args, stream);
  const auto score = [&]<typename Function>(const Function& chosen) {
    const auto launch = [&](auto kernel, const cudaLaunchConfig_t& config) {
      cudaLaunchKernelEx(&config, kernel, chosen, args, ColumnsPerBlock(args, blocks));
    };
    WithClusters<Function>(args.rows, blocks, SharedBytes(args, blocks), stream, launch);
  };
  std::visit(score, function);
  return cudaGetLastError();
}

}  // namespace lossd::kernels
