// Odds-ratio preference optimization.

#include <cmath>

#include "absl/status/status_macros.h"
#include "lossd/kernels/losses/dual.h"
#include "lossd/kernels/losses/options.h"
#include "lossd/kernels/losses/paired.h"

namespace lossd::kernels {
namespace {

// The odds of a certain sequence are infinite, so a mean log-probability is kept below this.
constexpr double kHighestLogProb = -1e-12;

// log(P / (1 - P)), from log P.
Dual LogOdds(Dual log_prob) {
  const Dual s = AtMost(log_prob, kHighestLogProb);
  const double miss = -std::expm1(s.value);
  return s.Chain(s.value - std::log(miss), 1 / miss);
}

}  // namespace

absl::StatusOr<Plan> PlanFor(const Orpo& options, BatchReader& batch) {
  ABSL_RETURN_IF_ERROR(CheckNotNegative("beta", options.beta));
  const auto formula = [beta = options.beta](const PairSide& chosen, const PairSide& rejected) {
    const Dual d = LogOdds(chosen.log_prob) - LogOdds(rejected.log_prob);
    return PairTerm{beta * Softplus(-d), {d.value, -Softplus(-d).value}};
  };
  return PlanPaired({.beta = options.beta,
                     .nll_weight = options.nll_weight,
                     .average = true,
                     .metric_names = {"log_odds", "log_sigmoid_odds"},
                     .formula = formula},
                    batch);
}

}  // namespace lossd::kernels
