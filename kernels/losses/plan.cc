#include "lossd/kernels/losses/plan.h"

#include <variant>

#include "absl/status/status_macros.h"

namespace lossd::kernels {

absl::StatusOr<Plan> PlanLoss(const Objective& objective, BatchReader& batch) {
  ABSL_ASSIGN_OR_RETURN(
      Plan plan,
      std::visit([&](const auto& options) { return PlanFor(options, batch); }, objective));
  ABSL_RETURN_IF_ERROR(batch.CheckAllTaken());
  return plan;
}

LossResult Reduce(const Plan& plan, const Scores& scores, std::span<float> weights) {
  const WorkRows& rows = plan.rows;
  const std::span<const RowStats> stats = scores.student;
  LossResult result;
  Metric entropy;
  Metric accuracy;
  for (int64_t i = 0; i < rows.size(); ++i) {
    if (i > 0 && rows.source[i] == rows.source[i - 1]) continue;
    ++result.live_rows;
    entropy.Add(stats[i].entropy);
    if (plan.labelled) accuracy.Add(stats[i].prediction == static_cast<float>(rows.labels[i]));
  }
  result.metrics["entropy"] = entropy;
  result.per_row["entropy"] = rows.Series([&](int64_t i) { return stats[i].entropy; });
  result.per_row["prediction"] =
      rows.Series<int64_t>([&](int64_t i) { return stats[i].prediction; });
  if (plan.labelled) {
    result.metrics["accuracy"] = accuracy;
    result.per_row["log_prob"] = rows.Series([&](int64_t i) { return stats[i].log_prob; });
  }
  plan.reduce(scores, result, weights);
  return result;
}

WorkRows LiveRows(const BatchReader& batch, const OptionalSpan<int64_t>& labels) {
  WorkRows rows = {.input_rows = batch.rows()};
  for (int32_t row = 0; row < batch.rows(); ++row) {
    if (labels && !batch.IsLive((*labels)[row])) continue;
    rows.source.push_back(row);
    if (labels) rows.labels.push_back(static_cast<int32_t>((*labels)[row]));
  }
  return rows;
}

}  // namespace lossd::kernels
