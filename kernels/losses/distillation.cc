// Losses against a teacher: the mean of soft_weight * divergence + hard_weight * NLL.

#include <type_traits>
#include <variant>

#include "absl/status/status_macros.h"
#include "lossd/kernels/losses/options.h"
#include "lossd/kernels/losses/plan.h"

namespace lossd::kernels {
namespace {

absl::Status PlanAcrossTokenizers(BatchReader& batch, Plan& plan) {
  if (std::holds_alternative<DistillationRow<CosineDistance>>(plan.function)) {
    return absl::InvalidArgumentError(
        "the cosine compares logits, and so needs one tokenizer; use JSD, KL or TVD");
  }
  const std::optional<int64_t> not_taught = plan.classes->not_taught;
  if (not_taught &&
      std::holds_alternative<DistillationRow<Pointwise<KlTerm<true>>>>(plan.function)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the reverse KL is infinite, because the teacher has no token in the student's class %d",
        *not_taught));
  }
  ABSL_ASSIGN_OR_RETURN(plan.spans, TakeSpans(batch, plan.rows.source, plan.labelled));
  plan.metrics["scored"] = {Quantity::kInSpan};
  plan.metrics["aligned"] = {Quantity::kBeginsSpan};
  return absl::OkStatus();
}

template <typename Measure>
absl::StatusOr<Plan> PlanDistillation(const Distillation& options, Measure measure,
                                      BatchReader& batch) {
  ABSL_RETURN_IF_ERROR(FirstError({CheckTemperature(options.temperature),
                                   CheckFinite("soft_weight", options.soft_weight),
                                   CheckFinite("hard_weight", options.hard_weight)}));
  ABSL_ASSIGN_OR_RETURN(const OptionalSpan<int64_t> labels, batch.TakeLabels());
  if (!labels && options.hard_weight != 0) {
    return absl::InvalidArgumentError("a hard_weight other than 0 needs labels");
  }

  Plan plan = {
      .rows = LiveRows(batch, labels),
      .labelled = labels.has_value(),
      .function = DistillationRow<Measure>{.measure = measure,
                                           .sharpness = static_cast<float>(1 / options.temperature),
                                           .soft_weight = static_cast<float>(options.soft_weight),
                                           .hard_weight = static_cast<float>(options.hard_weight)}};
  ABSL_ASSIGN_OR_RETURN(plan.top_tokens,
                        TakeTopTokens(batch, plan.rows.source, options.temperature));
  if (batch.TakeTeacher() == plan.top_tokens.has_value()) {
    return absl::InvalidArgumentError(
        "a divergence needs teacher_hidden and teacher_head, a teacher by name, or teacher_top_ids "
        "and teacher_top_log_probs: one of the three");
  }
  if (plan.top_tokens && std::is_same_v<Measure, CosineDistance>) {
    return absl::InvalidArgumentError(
        "the cosine needs all the teacher's logits, and not only its top tokens");
  }
  ABSL_ASSIGN_OR_RETURN(const double tokens, batch.TakeDenominator("tokens", plan.rows.size()));
  plan.formula = {.of_value = options.soft_weight, .of_log_prob = -options.hard_weight};
  plan.metrics = {{"soft_loss", {Quantity::kValue, /*weighted=*/true}}};
  if (labels) plan.metrics["hard_loss"] = {Quantity::kNll, /*weighted=*/true};
  plan.series = {{"loss", Quantity::kLoss}, {"divergence", Quantity::kValue}};
  ABSL_ASSIGN_OR_RETURN(plan.classes, TakeClasses(batch));
  if (plan.classes) {
    ABSL_RETURN_IF_ERROR(PlanAcrossTokenizers(batch, plan));
  } else {
    plan.metrics["top1_agreement"] = {Quantity::kAgreement};
    plan.series["teacher_prediction"] = Quantity::kTeacherPrediction;
  }
  ABSL_RETURN_IF_ERROR(SumRows(batch, tokens, /*with_entropy=*/true, plan));
  return plan;
}

}  // namespace

absl::StatusOr<Plan> PlanFor(const Kl& options, BatchReader& batch) {
  return options.reverse ? PlanDistillation(options, Pointwise<KlTerm<true>>{}, batch)
                         : PlanDistillation(options, Pointwise<KlTerm<false>>{}, batch);
}

absl::StatusOr<Plan> PlanFor(const Jsd& options, BatchReader& batch) {
  const double beta = options.beta;
  ABSL_RETURN_IF_ERROR(CheckFraction("beta", beta));
  if (beta == 0 || beta == 1) return PlanFor(Kl{options, /*reverse=*/beta == 1}, batch);
  if (beta <= 0.5) {
    return PlanDistillation(options, Pointwise<JsdTerm<true>>{{static_cast<float>(beta)}}, batch);
  }
  return PlanDistillation(options, Pointwise<JsdTerm<false>>{{static_cast<float>(1 - beta)}},
                          batch);
}

absl::StatusOr<Plan> PlanFor(const Tvd& options, BatchReader& batch) {
  return PlanDistillation(options, Pointwise<TvdTerm>{}, batch);
}

absl::StatusOr<Plan> PlanFor(const Cosine& options, BatchReader& batch) {
  ABSL_RETURN_IF_ERROR(CheckNotNegative("beta", options.beta));
  return PlanDistillation(options, CosineDistance{static_cast<float>(options.beta)}, batch);
}

}  // namespace lossd::kernels
