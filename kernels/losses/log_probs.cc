// The sum of the labels' log-probabilities, from which a client builds a loss of its own.

#include "absl/status/status_macros.h"
#include "lossd/kernels/losses/options.h"
#include "lossd/kernels/losses/plan.h"
#include "lossd/kernels/losses/row_sum.h"

namespace lossd::kernels {

absl::StatusOr<Plan> PlanFor(const LogProbs& options, BatchReader& batch) {
  ABSL_RETURN_IF_ERROR(CheckTemperature(options.temperature));
  ABSL_ASSIGN_OR_RETURN(const auto labels, Required("labels", batch.TakeLabels()));
  Plan plan = {.rows = LiveRows(batch, labels),
               .labelled = true,
               .function = LogProbRow{static_cast<float>(1 / options.temperature)}};
  ABSL_ASSIGN_OR_RETURN(const RowSum sum, RowSum::Take(batch, 1, /*with_entropy=*/true, plan));
  plan.reduce = [sum](const Scores& scores, LossResult& result, std::span<float>) {
    result.loss = sum.Loss(scores, [&](int64_t i) { return scores.student[i].log_prob; });
    result.per_row["mean_logit"] =
        scores.rows.Series([&](int64_t i) { return scores.student[i].mean_logit; });
  };
  return plan;
}

}  // namespace lossd::kernels
