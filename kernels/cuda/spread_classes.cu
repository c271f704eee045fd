// The second step of losses/classes.h, and the terms of losses/spans.h.
//
// A class's tokens lie all over a row. So a block streams through the row, and stages the listed
// tokens' logits in shared memory, as many as fit. On the way it finds both softmaxes, which the
// row kernel then need not.

#include <algorithm>
#include <functional>
#include <span>
#include <variant>

#include "lossd/kernels/cuda/block_team.cuh"
#include "lossd/kernels/cuda/launchers.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 1024;
using Team = BlockTeam<kThreads>;

// Passes each logit of a row through change(logit, column, place), and stores it if `writes`.
// Returns this thread's part of the results' ExpSum.
template <typename Change>
__device__ ExpSum<float> Sweep(const AcrossArgs& args, float* row, bool writes, Change change) {
  constexpr int kAtOnce = 4, kStep = 4 * kThreads;
  const int vocab = args.score.vocab, whole = vocab / 4 * 4;
  const uint16_t* const places = args.classes.places;
  ExpSum<float> sum = {args.classes.sharpness};
  const auto visit = [&](float& logit, int col, int place) {
    logit = change(logit, col, place);
    sum.Add(logit, static_cast<float>(col));
  };
  for (int first = 4 * threadIdx.x; first < whole; first += kAtOnce * kStep) {
    float4 logits[kAtOnce];
    ushort4 where[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int col = first + i * kStep;
      if (col >= whole) break;
      logits[i] = __ldcs(reinterpret_cast<const float4*>(row + col));
      where[i] = __ldg(reinterpret_cast<const ushort4*>(places + col));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int col = first + i * kStep;
      if (col >= whole) break;
      visit(logits[i].x, col, where[i].x);
      visit(logits[i].y, col + 1, where[i].y);
      visit(logits[i].z, col + 2, where[i].z);
      visit(logits[i].w, col + 3, where[i].w);
      if (writes) __stcs(reinterpret_cast<float4*>(row + col), logits[i]);
    }
  }
  if (const int col = whole + threadIdx.x; col < vocab) visit(row[col], col, places[col]);
  return sum;
}

// One block for each row. Of the listed tokens, the first `staged_count` are staged.
__global__ void __launch_bounds__(kThreads)
    SpreadKernel(const __grid_constant__ AcrossArgs args, int staged_count) {
  extern __shared__ float staged[];
  __shared__ Partial of_warps[Team::kWarps];
  Team team(of_warps);
  const ScoreArgs& score = args.score;
  const int64_t row = blockIdx.x;
  const auto merge = [&](const ExpSum<float>& sum) { return team.Merge(sum); };
  const auto keep = [&](const ExpSum<float>& sum, int64_t at) {
    if (threadIdx.x == 0) args.softmaxes[at] = {sum.max, sum.argmax, sum.rest};
  };

  const bool maps = !score.student_map.is_identity();
  const auto stage = [&](float logit, int col, int place) {
    if (maps) logit = score.student_map.Apply(logit, Column<float>{col});
    if (place < staged_count) staged[place] = logit;
    return logit;
  };
  const ExpSum<float> student = merge(Sweep(args, score.student + row * score.stride, maps, stage));
  keep(student, row);
  if (args.spans[row].rows > 0) {
    const ExpSum<float> untempered =
        student.sharpness == 1 ? student : merge(args.Untempered(row, threadIdx.x, kThreads));
    if (threadIdx.x == 0) args.KeepLogProb(row, untempered);
  }

  const int count = args.classes.lists.count, long_count = args.classes.lists.long_count;
  const std::span<float> all_staged(staged, staged_count);
  for (int list = threadIdx.x / kWarpSize; list < long_count; list += Team::kWarps) {
    args.classes.Spread(score, row, all_staged, list, threadIdx.x % kWarpSize, kWarpSize,
                        [](const ExpSum<float>& sum) { return MergeLanes(sum, kWarpSize); });
  }
  // The first warps have had the longest lists.
  for (int list = long_count + kThreads - 1 - threadIdx.x; list < count; list += kThreads)
    args.classes.Spread(score, row, all_staged, list, 0, 1, std::identity());
  __syncthreads();  // Every share is staged or added.

  const auto add = [&](float logit, int, int place) {
    return place < staged_count ? logit + staged[place] : logit;
  };
  keep(merge(Sweep(args, score.teacher + row * score.stride, staged_count > 0, add)),
       score.rows + row);
}

// One thread for each row.
template <typename Formula>
__global__ void SpanTermsKernel(const Formula formula, const __grid_constant__ AcrossArgs args) {
  const int64_t row = blockIdx.x * kWarpSize + threadIdx.x;
  if (row < args.score.rows) args.FindTerm(formula, row);
}

}  // namespace

cudaError_t SpreadClasses(const RowFunction& function, const AcrossArgs& args,
                          int most_shared_bytes, cudaStream_t stream) {
  const int dynamic_bytes = most_shared_bytes - static_cast<int>(Team::kWarps * sizeof(Partial));
  const int staged_count =
      std::min({args.classes.lists.tokens, dynamic_bytes / 4, int{Classes::kNoPlace}});
  cudaFuncSetAttribute(SpreadKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes);
  SpreadKernel<<<args.score.rows, kThreads, staged_count * sizeof(float), stream>>>(args,
                                                                                    staged_count);
  const auto find_terms = [&]<typename Function>(const Function& chosen) {
    if constexpr (MatchesSpans<Function>) {
      SpanTermsKernel<<<CeilDiv(args.score.rows, kWarpSize), kWarpSize, 0, stream>>>(
          chosen.measure.formula, args);
    }
  };
  std::visit(find_terms, function);
  return cudaGetLastError();
}

}  // namespace lossd::kernels
