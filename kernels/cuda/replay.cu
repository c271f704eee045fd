// Some columns of G again, from a tape (losses/tape.h). No merge is needed, so a block takes a
// piece of one row, and makes the function's passes over it in shared memory.

#include <variant>

#include "lossd/kernels/cuda/block_row.cuh"
#include "lossd/kernels/cuda/launchers.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kPieceColumns = 2048;

// Only RowStats::grad_excess would be merged, and a head's gradient has no use for that.
struct NoTeam {
  __device__ Sums<float, 1> MergeLast(Sums<float, 1> /*mine*/) { return {}; }
};

template <typename Function>
__global__ void __launch_bounds__(kThreads)
    ReplayKernel(const Function function, const __grid_constant__ ReplayArgs args) {
  __shared__ float4 student[kPieceColumns / 4];
  __shared__ float4 teacher[Function::kUsesTeacher ? kPieceColumns / 4 : 1];
  const ScoreArgs& score = args.score;
  const int64_t index = blockIdx.x;
  const int offset = blockIdx.y * kPieceColumns;
  const int count = min(kPieceColumns, score.stride - offset);
  const auto load = [&](float4* to, const float* rows) {
    const auto* from = reinterpret_cast<const float4*>(rows + index * score.stride + offset);
#pragma unroll
    for (int i = 0; i < kPieceColumns / 4; i += kThreads) {
      if (const int at = i + threadIdx.x; at < count / 4) to[at] = __ldcs(from + at);
    }
  };
  load(student, score.student);
  if constexpr (Function::kUsesTeacher) load(teacher, score.teacher);
  __syncthreads();  // The last few columns are visited by other threads than loaded them.

  NoTeam team;
  BlockRow<kThreads, Function::kUsesTeacher, NoTeam> row(
      score, index, args.columns.begin + offset, count, reinterpret_cast<float*>(student),
      reinterpret_cast<float*>(teacher), team, args.columns.begin);
  ReplayRow(function, score, index, row, offset == 0 && threadIdx.x == 0);
}

}  // namespace

cudaError_t Replay(const RowFunction& function, const ReplayArgs& args, cudaStream_t stream) {
  const dim3 blocks(args.score.rows, CeilDiv(args.score.stride, kPieceColumns));
  std::visit(
      [&](const auto& chosen) { ReplayKernel<<<blocks, kThreads, 0, stream>>>(chosen, args); },
      function);
  return cudaGetLastError();
}

}  // namespace lossd::kernels
