// What a teacher with another tokenizer adds to a slice: see classes.h and spans.h.

#include <variant>

#include "lossd/kernels/cuda/block_team.cuh"
#include "lossd/kernels/cuda/launchers.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kRowThreads = 1024;

// In the classes' kernels a row's blocks are neighbours, so that few rows are in flight and their
// scattered logits stay in the L2 cache. blockIdx.y is the row.

// One thread for each list.
__global__ void ShortListsKernel(const __grid_constant__ ClassArgs args) {
  const int list = blockIdx.x * kThreads + threadIdx.x;
  if (list >= args.lists.short_count) return;
  args.Run(blockIdx.y, list, 0, 1, [](const ExpSum<float>& sum) { return sum; });
}

// One warp for each list.
__global__ void LongListsKernel(const __grid_constant__ ClassArgs args) {
  static_assert(ClassLists::kMaxInShort >= kWarpSize);  // So that each lane has a token.
  const int list = args.lists.short_count + (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  if (list >= args.lists.count) return;
  args.Run(blockIdx.y, list, threadIdx.x % kWarpSize, kWarpSize, [](const ExpSum<float>& sum) {
    __syncwarp();  // Every lane has read the class's home.
    return MergeLanes(sum, kWarpSize);
  });
}

// One block for each row.
__global__ void __launch_bounds__(kRowThreads)
    LogProbsKernel(const __grid_constant__ SpanArgs args) {
  using Team = BlockTeam<kRowThreads>;
  __shared__ Partial of_warps[Team::kWarps];
  if (args.spans[blockIdx.x].rows == 0) return;
  args.FindLogProb(blockIdx.x, threadIdx.x, kRowThreads,
                   [&](const ExpSum<float>& sum) { return Team(of_warps).Merge(sum); });
}

// One thread for each row.
template <typename Formula>
__global__ void SpanTermsKernel(const Formula formula, const __grid_constant__ SpanArgs args) {
  const int64_t row = blockIdx.x * kThreads + threadIdx.x;
  if (row < args.score.rows) args.FindTerm(formula, row);
}

template <typename Function>
void LaunchSpanTerms(const Function& function, const SpanArgs& args, cudaStream_t stream) {
  if constexpr (MatchesSpans<Function>) {
    SpanTermsKernel<<<CeilDiv(args.score.rows, kThreads), kThreads, 0, stream>>>(
        function.measure.formula, args);
  }
}

}  // namespace

cudaError_t SumClasses(const ClassArgs& args, cudaStream_t stream) {
  const auto grid = [&](int64_t threads) { return dim3(CeilDiv(threads, kThreads), args.rows); };
  const int64_t shorter = args.lists.short_count, longer = args.lists.count - shorter;
  if (shorter > 0) ShortListsKernel<<<grid(shorter), kThreads, 0, stream>>>(args);
  if (longer > 0) LongListsKernel<<<grid(longer * kWarpSize), kThreads, 0, stream>>>(args);
  return cudaGetLastError();
}

cudaError_t MatchSpans(const RowFunction& function, const SpanArgs& args, cudaStream_t stream) {
  LogProbsKernel<<<args.score.rows, kRowThreads, 0, stream>>>(args);
  std::visit([&](const auto& chosen) { LaunchSpanTerms(chosen, args, stream); }, function);
  return cudaGetLastError();
}

}  // namespace lossd::kernels
