// The row kernel for any card: one block scores a row where it lies, so each pass reads it again.

#include <variant>

#include "lossd/kernels/cuda/block_row.cuh"
#include "lossd/kernels/cuda/block_team.cuh"
#include "lossd/kernels/cuda/launchers.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 1024;
using Team = BlockTeam<kThreads>;

template <typename Function>
__global__ void __launch_bounds__(kThreads)
    ScorePortableKernel(const Function function, const __grid_constant__ ScoreArgs args) {
  __shared__ Partial of_warps[Team::kWarps];
  const int64_t index = blockIdx.x;
  const RowInputs in = ReadRowInputs(args, index);
  __syncthreads();  // The label's logit is read before its owner maps it in place.

  Team team(of_warps);
  const int64_t offset = index * args.stride;
  BlockRow<kThreads, Function::kUsesTeacher, Team> row(
      args, index, 0, args.stride, args.student + offset, args.teacher + offset, team);
  ScoreRow(function, args, index, in, row, threadIdx.x == 0);
}

}  // namespace

cudaError_t ScorePortable(const RowFunction& function, const ScoreArgs& args, cudaStream_t stream) {
  ClearSplitRows(args, stream);
  std::visit(
      [&](const auto& chosen) {
        ScorePortableKernel<<<args.rows, kThreads, 0, stream>>>(chosen, args);
      },
      function);
  return cudaGetLastError();
}

}  // namespace lossd::kernels
