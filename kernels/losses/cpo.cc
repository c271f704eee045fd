// Contrastive preference optimization, and SimPO, which is the same on means and with a margin.

#include "absl/status/status_macros.h"
#include "lossd/kernels/losses/dual.h"
#include "lossd/kernels/losses/options.h"
#include "lossd/kernels/losses/paired.h"

namespace lossd::kernels {
namespace {

absl::StatusOr<Plan> PlanWithMargin(const Cpo& options, double gamma, BatchReader& batch) {
  const double beta = options.beta;
  const double e = options.label_smoothing;
  ABSL_RETURN_IF_ERROR(FirstError({CheckPositive("beta", beta), CheckFinite("gamma", gamma),
                                   CheckFraction("label_smoothing", e)}));
  const auto formula = [=](const PairSide& chosen, const PairSide& rejected) {
    const Dual d = beta * (chosen.log_prob - rejected.log_prob) - gamma;
    return PairTerm{(1 - e) * Softplus(-d) + e * Softplus(d)};
  };
  return PlanPaired({.beta = beta,
                     .nll_weight = options.nll_weight,
                     .average = options.average_log_prob,
                     .formula = formula},
                    batch);
}

}  // namespace

absl::StatusOr<Plan> PlanFor(const Cpo& options, BatchReader& batch) {
  return PlanWithMargin(options, 0, batch);
}

absl::StatusOr<Plan> PlanFor(const SimPo& options, BatchReader& batch) {
  return PlanWithMargin({.beta = options.beta,
                         .label_smoothing = options.label_smoothing,
                         .average_log_prob = true,
                         .nll_weight = options.nll_weight},
                        options.gamma, batch);
}

}  // namespace lossd::kernels
