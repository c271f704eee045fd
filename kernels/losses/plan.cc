#include "lossd/kernels/losses/plan.h"

#include <variant>

#include "absl/status/status_macros.h"

namespace lossd::kernels {

absl::StatusOr<Plan> PlanLoss(const Objective& objective, BatchReader& batch) {
  ABSL_ASSIGN_OR_RETURN(
      Plan plan,
      std::visit([&](const auto& options) { return PlanFor(options, batch); }, objective));
  ABSL_RETURN_IF_ERROR(batch.CheckAllTaken());
  plan.metrics["entropy"] = {Quantity::kEntropy};
  plan.series["entropy"] = Quantity::kEntropy;
  plan.series["prediction"] = Quantity::kPrediction;
  if (plan.labelled) {
    plan.metrics["accuracy"] = {Quantity::kCorrect};
    plan.series["log_prob"] = Quantity::kLogProb;
  }
  return plan;
}

LossResult Reduce(const Plan& plan, const Scores& scores, std::span<float> weights) {
  const WorkRows& rows = plan.rows;
  const auto or_null = [](const auto& values) { return values.empty() ? nullptr : values.data(); };
  const ScoredRows scored = {
      .formula = plan.formula,
      .stats = scores.student.data(),
      .labels = rows.labels.data(),
      .teacher_best = plan.top_tokens ? or_null(plan.top_tokens->best) : nullptr,
      .row_weights = or_null(plan.row_weights),
      .entropy_weights = or_null(plan.entropy_weights),
      .spans = or_null(plan.spans)};
  const auto total = [&](const Tally& tally) {
    Metric metric;
    for (int64_t i = 0; i < rows.size(); ++i) {
      if (i == 0 || rows.source[i] != rows.source[i - 1]) metric.Add(scored.Addend(tally, i));
    }
    if (tally.weighted) metric.count = plan.denominator;
    return metric;
  };

  LossResult result;
  for (const auto& [name, tally] : plan.metrics) result.metrics[name] = total(tally);
  result.live_rows = static_cast<int64_t>(result.metrics["entropy"].count);
  for (const auto& [name, quantity] : plan.series) {
    const auto value = [&](int64_t i) { return scored.Of(quantity, i); };
    result.per_row[name] =
        IsTokenId(quantity) ? Values(rows.Series<int64_t>(value)) : Values(rows.Series(value));
  }
  if (plan.reduce) {
    plan.reduce(scores, result, weights);
  } else {
    result.loss = total({Quantity::kTerm, /*weighted=*/true}).sum / plan.denominator;
  }
  return result;
}

absl::Status SumRows(BatchReader& batch, double denominator, bool with_entropy, Plan& plan) {
  ABSL_ASSIGN_OR_RETURN(const OptionalSpan<float> of_values,
                        batch.TakePerRow<float>("row_weights"));
  OptionalSpan<float> of_entropy;
  if (with_entropy) {
    ABSL_ASSIGN_OR_RETURN(of_entropy, batch.TakePerRow<float>("entropy_weights"));
  }
  plan.denominator = denominator;
  std::vector<float>& weights = plan.weights.emplace();
  for (const int32_t row : plan.rows.source) {
    const float weight = of_values ? (*of_values)[row] : 1;
    if (of_values || of_entropy) plan.row_weights.push_back(weight);
    if (of_entropy) plan.entropy_weights.push_back((*of_entropy)[row]);
    // With the entropy two gradients share the row of G, so each is weighed there.
    weights.push_back(static_cast<float>((of_entropy ? 1 : weight) / denominator));
  }
  return absl::OkStatus();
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
