// Direct preference optimization. u and v are the rewards of the chosen and the rejected sequence.

#include <cmath>
#include <map>
#include <ranges>
#include <string_view>

#include "absl/status/status_macros.h"
#include "lossd/kernels/losses/dual.h"
#include "lossd/kernels/losses/options.h"
#include "lossd/kernels/losses/paired.h"

namespace lossd::kernels {
namespace {

struct Pair {
  Dual u, v;
  Dual d;            // u - v
  Dual per_token_d;  // The same with each reward divided by its sequence's length.
  double beta, e, tau;
};

using Formula = Dual (*)(const Pair&);

const std::map<std::string_view, Formula>& Formulas() {
  static const std::map<std::string_view, Formula> formulas = {
      {"sigmoid", [](const Pair& p) { return Softplus(-p.d); }},
      {"sigmoid_norm", [](const Pair& p) { return Softplus(-p.per_token_d); }},
      {"ipo", [](const Pair& p) { return Square((p.per_token_d - 0.5) / p.beta); }},
      {"hinge", [](const Pair& p) { return AtLeast(1 - p.d, 0); }},
      {"robust",
       [](const Pair& p) {
         return ((1 - p.e) * Softplus(-p.d) - p.e * Softplus(p.d)) / (1 - 2 * p.e);
       }},
      {"exo_pair",
       [](const Pair& p) {
         return -Sigmoid(p.d) * (Softplus(-p.d) + std::log1p(-p.e)) -
                Sigmoid(-p.d) * (Softplus(p.d) + std::log(p.e));
       }},
      {"nca_pair",
       [](const Pair& p) { return Softplus(-p.u) + (Softplus(p.u) + Softplus(p.v)) / 2; }},
      {"bco_pair", [](const Pair& p) { return Softplus(-p.u) + Softplus(p.v); }},
      {"sppo_hard",
       [](const Pair& p) { return (Square(p.u - 0.5) + Square(p.v + 0.5)) / (p.beta * p.beta); }},
      {"apo_zero", [](const Pair& p) { return Sigmoid(-p.u) + Sigmoid(p.v); }},
      {"apo_down", [](const Pair& p) { return Sigmoid(p.u) + Sigmoid(-p.d); }},
      {"discopop",  // sigmoid(d / tau) exp(-d) is formed in log space, where it is not 0 * inf.
       [](const Pair& p) {
         return Sigmoid(-p.d / p.tau) * Softplus(-p.d) + Exp(-Softplus(-p.d / p.tau) - p.d);
       }},
  };
  return formulas;
}

absl::Status CheckOptions(const Dpo& options, double tau) {
  const std::string& type = options.loss_type;
  const double e = options.label_smoothing;
  ABSL_RETURN_IF_ERROR(CheckChoice("loss_type", type, std::views::keys(Formulas())));
  return FirstError(
      {CheckPositive("beta", options.beta), CheckPositive("discopop_tau", tau),
       CheckApplies("label_smoothing", e != 0, type == "robust" || type == "exo_pair", type),
       CheckApplies("discopop_tau", options.discopop_tau.has_value(), type == "discopop", type),
       CheckApplies("average_log_prob", options.average_log_prob,
                    type != "ipo" && type != "sigmoid_norm", type),
       type == "exo_pair"
           ? CheckNumber("label_smoothing", e, e > 0 && e < 1, "in (0, 1) for exo_pair")
           : CheckNumber("label_smoothing", e, e >= 0 && e < 0.5, "in [0, 0.5)")});
}

}  // namespace

absl::StatusOr<Plan> PlanFor(const Dpo& options, BatchReader& batch) {
  const double tau = options.discopop_tau.value_or(0.05);
  ABSL_RETURN_IF_ERROR(CheckOptions(options, tau));
  const auto formula = [beta = options.beta, e = options.label_smoothing, tau,
                        of = Formulas().at(options.loss_type)](const PairSide& chosen,
                                                               const PairSide& rejected) {
    const Dual u = beta * (chosen.log_prob - chosen.reference);
    const Dual v = beta * (rejected.log_prob - rejected.reference);
    return PairTerm{of({u, v, u - v, u / chosen.length - v / rejected.length, beta, e, tau})};
  };
  return PlanPaired({.beta = options.beta,
                     .nll_weight = options.nll_weight,
                     .average = options.average_log_prob,
                     .takes_reference = true,
                     .formula = formula},
                    batch);
}

}  // namespace lossd::kernels
