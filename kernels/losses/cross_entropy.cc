// Cross-entropy. Under "mean" the label term is divided by the labels' class weights and the z-loss
// by their number; see CrossEntropyRow for a row's terms.

#include <numeric>

#include "absl/status/status_macros.h"
#include "lossd/kernels/losses/options.h"
#include "lossd/kernels/losses/plan.h"

namespace lossd::kernels {
namespace {

struct Divisors {
  double of_label_term = 1;
  double of_z_loss = 1;
};

absl::StatusOr<Divisors> TakeDivisors(const CrossEntropy& options, const WorkRows& rows,
                                      const OptionalSpan<float>& class_weights,
                                      BatchReader& batch) {
  Divisors divisors;
  if (options.reduction != "mean") return divisors;
  if (!class_weights || options.z_loss != 0) {
    ABSL_ASSIGN_OR_RETURN(divisors.of_z_loss, batch.TakeDenominator("tokens", rows.size()));
    divisors.of_label_term = divisors.of_z_loss;
  }
  if (class_weights) {
    double weight = 0;
    for (const int32_t label : rows.labels) weight += (*class_weights)[label];
    ABSL_ASSIGN_OR_RETURN(divisors.of_label_term, batch.TakeDenominator("label_weight", weight));
  }
  return divisors;
}

}  // namespace

absl::StatusOr<Plan> PlanFor(const CrossEntropy& options, BatchReader& batch) {
  ABSL_RETURN_IF_ERROR(
      FirstError({CheckFraction("label_smoothing", options.label_smoothing),
                  CheckNotNegative("z_loss", options.z_loss),
                  CheckChoice("reduction", options.reduction, {"mean", "sum", "none"})}));
  ABSL_ASSIGN_OR_RETURN(const auto labels, Required("labels", batch.TakeLabels()));
  ABSL_ASSIGN_OR_RETURN(const OptionalSpan<float> class_weights,
                        batch.Take<float>("class_weights", batch.vocab(), "vocabulary entry"));
  Plan plan = {.rows = LiveRows(batch, labels), .labelled = true};
  auto class_weight_sum = static_cast<double>(batch.vocab());
  if (class_weights) {
    plan.class_weights = *class_weights;
    class_weight_sum = std::accumulate(class_weights->begin(), class_weights->end(), 0.0);
  }

  // Both terms go over one divisor, so that a row has one weight.
  ABSL_ASSIGN_OR_RETURN(const Divisors divisors,
                        TakeDivisors(options, plan.rows, class_weights, batch));
  const double divisor = options.z_loss != 0 ? divisors.of_z_loss : divisors.of_label_term;
  const double ce_factor = divisor / divisors.of_label_term;
  plan.function = CrossEntropyRow{.smoothing = static_cast<float>(options.label_smoothing),
                                  .z_loss = static_cast<float>(options.z_loss),
                                  .ce_factor = static_cast<float>(ce_factor),
                                  .class_weight_sum = static_cast<float>(class_weight_sum),
                                  .token_scaling = options.token_scaling};
  plan.formula = {
      .of_square = options.z_loss, .in_term = ce_factor, .token_scaling = options.token_scaling};
  plan.metrics = {{"z_loss", {Quantity::kZLoss, /*weighted=*/true}}};
  plan.series = {{"loss", Quantity::kLoss}, {"z_loss", Quantity::kZLoss}};
  ABSL_RETURN_IF_ERROR(SumRows(batch, divisor, /*with_entropy=*/false, plan));
  return plan;
}

}  // namespace lossd::kernels
