// What stands between other sources and a teacher's logits: see final_norm.h and top_tokens.h. Both
// kernels have one block per row.

#include <cfloat>

#include "lossd/kernels/cuda/block_team.cuh"
#include "lossd/kernels/cuda/element_type.cuh"
#include "lossd/kernels/cuda/launchers.h"
#include "lossd/kernels/losses/reductions.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 512;
using Team = BlockTeam<kThreads>;

// The sum of term(col) over [0, cols), in every thread.
template <typename Term>
__device__ float SumColumns(Team& team, int cols, Term term) {
  Sums<float, 1> sum = {};
  for (int col = threadIdx.x; col < cols; col += kThreads) sum.values[0] += term(col);
  return team.Merge(sum).values[0];
}

template <typename T>
__global__ void NormalizeKernel(NormalizeArgs args) {
  __shared__ Partial of_warps[Team::kWarps];
  Team team(of_warps);
  const int cols = args.rows.cols;
  T* const row = static_cast<T*>(args.rows.data) + int64_t{blockIdx.x} * cols;
  const auto x = [&](int col) { return static_cast<float>(row[col]); };
  const float center = args.Center(SumColumns(team, cols, x) / cols);
  const auto square = [&](int col) { return (x(col) - center) * (x(col) - center); };
  const float scale = args.Scale(SumColumns(team, cols, square) / cols);
  for (int col = threadIdx.x; col < cols; col += kThreads) {
    row[col] = static_cast<T>(args.Finish((x(col) - center) * scale, col));
  }
}

__global__ void SpreadTailKernel(const __grid_constant__ SpreadTailArgs args) {
  __shared__ Partial of_warps[Team::kWarps];
  Team team(of_warps);
  const int64_t row = blockIdx.x;
  const int vocab = args.score.vocab;
  float* const out = args.score.teacher + row * args.score.stride;
  const auto set_top = [&](auto logit) {
    __syncthreads();  // The columns' own threads have written them.
    for (int64_t i = row * args.k + threadIdx.x; i < (row + 1) * args.k; i += kThreads) {
      if (args.ids[i] >= 0) out[args.ids[i]] = logit(i);
    }
    __syncthreads();  // They may read them again.
  };
  for (int col = threadIdx.x; col < vocab; col += kThreads)
    out[col] = args.score.StudentLogit(row, col);
  set_top([](int64_t) { return -INFINITY; });
  Largest<float> largest = {-FLT_MAX};
  for (int col = threadIdx.x; col < vocab; col += kThreads) largest.Merge({out[col]});
  const float max = team.Merge(largest).value;
  const auto share = [&](int col) { return Exp(out[col] - max, 1 / args.temperature); };
  const float shift = args.TailShift(row, SumColumns(team, vocab, share));
  for (int col = threadIdx.x; col < vocab; col += kThreads) out[col] = (out[col] - max) + shift;
  set_top([&](int64_t i) { return args.logits[i]; });
}

}  // namespace

cudaError_t Normalize(const NormalizeArgs& args, cudaStream_t stream) {
  return WithType(args.rows.dtype, [&](auto type) {
    NormalizeKernel<decltype(type)><<<args.rows.rows, kThreads, 0, stream>>>(args);
  });
}

cudaError_t SpreadTail(const SpreadTailArgs& args, cudaStream_t stream) {
  SpreadTailKernel<<<args.score.rows, kThreads, 0, stream>>>(args);
  return cudaGetLastError();
}

}  // namespace lossd::kernels
