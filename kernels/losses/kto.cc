// Kahneman-Tversky optimization: the mean over sequences of
//   class weight * sigmoid(-k beta (log_prob - reference - baseline)),
// where k is 1 for a desirable sequence and -1 for an undesirable one.

#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "lossd/kernels/losses/dual.h"
#include "lossd/kernels/losses/options.h"
#include "lossd/kernels/losses/plan.h"
#include "lossd/kernels/losses/sequences.h"

namespace lossd::kernels {
namespace {

struct KtoReducer {
  Kto options;
  Sequences sequences;
  Reference reference;
  std::span<const int64_t> desirable;
  OptionalSpan<float> baseline;
  double count = 1;

  Dual Formula(size_t s, Dual log_ratio) const {
    const Dual gain = options.beta * (log_ratio - (baseline ? (*baseline)[s] : 0));
    return desirable[s] != 0 ? options.desirable_weight * Sigmoid(-gain)
                             : options.undesirable_weight * Sigmoid(gain);
  }

  void operator()(const Scores& scores, LossResult& result, std::span<float> weights) const {
    const std::vector<SequenceScore> scored =
        ScoreSequences(scores, sequences, reference, options.average_log_prob);
    for (const std::string side : {"desirable", "undesirable"}) {
      for (const char* name : {"_log_prob", "_reward", "_logit"}) result.metrics[side + name] = {};
    }
    for (size_t s = 0; s < sequences.size(); ++s) {
      if (sequences[s].empty()) continue;
      const double log_ratio = scored[s].log_prob - scored[s].reference;
      const Dual term = Formula(s, Dual::First(log_ratio)) / count;
      result.loss += term.value;
      for (const int32_t row : sequences[s]) {
        weights[row] = static_cast<float>(term.by_first * scored[s].slope);
      }
      CountSequence(desirable[s] != 0 ? "desirable" : "undesirable", scored[s], options.beta,
                    result);
    }
    ReportSequences(scored, options.beta, result);
  }
};

}  // namespace

absl::StatusOr<Plan> PlanFor(const Kto& options, BatchReader& batch) {
  ABSL_RETURN_IF_ERROR(
      FirstError({CheckPositive("beta", options.beta),
                  CheckNotNegative("desirable_weight", options.desirable_weight),
                  CheckNotNegative("undesirable_weight", options.undesirable_weight)}));
  ABSL_ASSIGN_OR_RETURN(const auto labels, Required("labels", batch.TakeLabels()));
  ABSL_ASSIGN_OR_RETURN(const auto offsets, batch.TakeSequenceOffsets());
  const int64_t count = std::ssize(offsets) - 1;

  Plan plan = {.rows = LiveRows(batch, labels), .labelled = true, .function = LogProbRow{}};
  KtoReducer reducer = {.options = options, .sequences = GroupRows(plan.rows, labels, offsets)};
  ABSL_ASSIGN_OR_RETURN(reducer.reference, Reference::Take(batch, LogProbRow{}, count, plan));
  ABSL_ASSIGN_OR_RETURN(reducer.desirable,
                        Required("desirable", batch.Take<int64_t>("desirable", count, "sequence")));
  for (const int64_t flag : reducer.desirable) {
    ABSL_RETURN_IF_ERROR(
        CheckNumber("an entry of desirable", flag, flag == 0 || flag == 1, "0 or 1"));
  }
  ABSL_ASSIGN_OR_RETURN(reducer.baseline, batch.Take<float>("kl_baseline", count, "sequence"));
  ABSL_ASSIGN_OR_RETURN(reducer.count, batch.TakeDenominator("sequences", count));
  plan.reduce = std::move(reducer);
  return plan;
}

}  // namespace lossd::kernels
