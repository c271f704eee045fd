// The forward KL's gradient is q - p. Once both softmaxes are known it depends on no sum over the
// row, so a block can stream through the logits once, and needs no cluster to hold them.

#include <variant>

#include "lossd/kernels/cuda/block_team.cuh"
#include "lossd/kernels/cuda/launchers.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 512;
using Team = BlockTeam<kThreads>;
using ForwardKl = DistillationRow<Pointwise<KlTerm<false>>>;

// One block per row.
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

}  // namespace

std::optional<cudaError_t> ScoreInOnePass(const RowFunction& function, const ScoreArgs& args,
                                          cudaStream_t stream) {
  const ForwardKl* const kl = std::get_if<ForwardKl>(&function);
  const bool only_divergence = kl != nullptr && kl->hard_weight == 0 &&
                               args.entropy_weights == nullptr &&
                               (args.labels == nullptr || kl->sharpness == 1);
  const bool plain_gradient = args.grad != nullptr && args.grad_dtype == DType::kBFloat16 &&
                              args.precision == Precision::kExact && args.tapes == nullptr;
  if (!only_divergence || !plain_gradient || !args.is_mapped()) return std::nullopt;
  ForwardKlKernel<<<args.rows, kThreads, 0, stream>>>(*kl, args);
  return cudaGetLastError();
}

}  // namespace lossd::kernels
