// The sum of the labels' log-probabilities, from which a client builds a loss of its own.

#include "absl/status/status_macros.h"
#include "lossd/kernels/losses/options.h"
#include "lossd/kernels/losses/plan.h"

namespace lossd::kernels {

absl::StatusOr<Plan> PlanFor(const LogProbs& options, BatchReader& batch) {
  ABSL_RETURN_IF_ERROR(CheckTemperature(options.temperature));
  ABSL_ASSIGN_OR_RETURN(const auto labels, Required("labels", batch.TakeLabels()));
  Plan plan = {.rows = LiveRows(batch, labels),
               .labelled = true,
               .function = LogProbRow{static_cast<float>(1 / options.temperature)}};
  plan.series = {{"mean_logit", Quantity::kMeanLogit}};
  ABSL_RETURN_IF_ERROR(SumRows(batch, 1, /*with_entropy=*/true, plan));
  return plan;
}

}  // namespace lossd::kernels
