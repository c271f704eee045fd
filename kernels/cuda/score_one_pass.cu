// Some gradients depend on no sum over the row once the softmaxes are known: the forward KL's q -
// p, and a plain function's q - one_hot. A block can then stream through a row's logits once, and
// needs no cluster to hold them. The kernels have one block per row.

#include <variant>

#include "lossd/kernels/cuda/block_team.cuh"
#include "lossd/kernels/cuda/launchers.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 512;
using Team = BlockTeam<kThreads>;
using ForwardKl = DistillationRow<Pointwise<KlTerm<false>>>;

__global__ void __launch_bounds__(kThreads, 3)
    ForwardKlKernel(const ForwardKl function, const __grid_constant__ ScoreArgs args) {
  __shared__ Partial of_warps[Team::kWarps];
  Team team(of_warps);
  const int64_t index = blockIdx.x, offset = index * args.stride;
  const RowInputs in = ReadRowInputs(args, index);
  const Softmax student(SumOf(in.student_softmax, function.sharpness));
  const Softmax teacher(SumOf(in.teacher_softmax, function.sharpness));
  const float factor = function.soft_weight * function.sharpness;

  Sums<float, 2> sums = {};
  const auto gradient = [&](const Column<float>& column) {
    const float log_q = student.LogProb(column.student), log_p = teacher.LogProb(column.teacher);
    const float q = Exp(log_q);
    const Term<float> term =
        function.measure.formula(Probabilities<float>{q, Exp(log_p), log_q, log_p});
    sums.Merge({{term.value, q * log_q}});
    return factor * term.slope * args.student_map.Slope(column.student);
  };
  BlockRow<kThreads, true, Team> row(args, index, 0, args.stride, args.student + offset,
                                     args.teacher + offset, team);
  const float excess = row.Write(gradient, /*sums_to_zero=*/args.student_map.softcap == 0);
  sums = team.Merge(sums);
  if (threadIdx.x != 0) return;
  args.stats[index] = {.value = sums.values[0],
                       .log_prob = in.label >= 0 ? student.LabelLogProb(in) : 0,
                       .entropy = -sums.values[1],
                       .prediction = student.argmax,
                       .teacher_prediction = teacher.argmax,
                       .grad_excess = excess};
}

// WriteSplit for a plain function, without its pass for the norm. The norm of q - one_hot is from 1
// to 1.42 times the label's 1 - q, which therefore stands in for it in the threshold.
template <typename Function>
__global__ void __launch_bounds__(kThreads, 3)
    SplitMissesKernel(const Function function, const __grid_constant__ ScoreArgs args) {
  __shared__ Partial of_warps[Team::kWarps];
  Team team(of_warps);
  const int64_t index = blockIdx.x;
  const RowInputs in = ReadRowInputs(args, index);
  const Softmax softmax(SumOf(in.student_softmax, function.sharpness));
  const float log_prob = softmax.LabelLogProb(in);
  const MinusOneHot minus_one_hot(in.label, log_prob);
  const float unit = (kMinThreshold - Expm1(log_prob) / kNormOverThreshold) / kLargestFp8;

  Sums<float, 2> sums = {};
  const auto miss = [&, scale = 1 / unit](const Column<float>& column) {
    const float log_q = softmax.LogProb(column.student);
    const float q = Exp(log_q);
    sums.Merge({{q * log_q, column.student}});
    return scale * minus_one_hot(q, column);
  };
  BlockRow<kThreads, false, Team> row(args, index, 0, args.stride,
                                      args.student + index * args.stride, nullptr, team);
  const float excess = row.WriteSplitOf(miss);
  sums = team.Merge(sums);
  if (threadIdx.x != 0) return;
  RowStats stats = function.Stats(args, in, softmax, -sums.values[0], sums.values[1]);
  stats.grad_factor = function.MissFactor(args, in, log_prob) * args.student_map.scale * unit;
  stats.grad_excess = excess;
  args.stats[index] = stats;
}

// Each says whether it has launched a kernel.

bool Launch(const ForwardKl& function, const ScoreArgs& args, cudaStream_t stream) {
  if (function.hard_weight != 0 || (args.labels != nullptr && function.sharpness != 1) ||
      args.precision != Precision::kExact) {
    return false;
  }
  ForwardKlKernel<<<args.rows, kThreads, 0, stream>>>(function, args);
  return true;
}

template <typename Function>
bool Launch(const Function& function, const ScoreArgs& args, cudaStream_t stream) {
  if constexpr (!Function::kUsesTeacher) {
    if (function.is_plain() && args.precision == Precision::kFast &&
        args.student_map.softcap == 0) {
      ClearSplitRows(args, stream);
      SplitMissesKernel<<<args.rows, kThreads, 0, stream>>>(function, args);
      return true;
    }
  }
  return false;
}

}  // namespace

std::optional<cudaError_t> ScoreInOnePass(const RowFunction& function, const ScoreArgs& args,
                                          cudaStream_t stream) {
  const auto launch = [&](const auto& chosen) { return Launch(chosen, args, stream); };
  if (!args.is_mapped() || args.grad == nullptr || args.grad_dtype != DType::kBFloat16 ||
      args.entropy_weights != nullptr || args.tapes != nullptr || !std::visit(launch, function)) {
    return std::nullopt;
  }
  return cudaGetLastError();
}

}  // namespace lossd::kernels
