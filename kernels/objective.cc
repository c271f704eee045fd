#include "lossd/kernels/objective.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

// Moves the option that has a member's name into that member of `out`, if there is one.
#define LOSSD_OPTION(member) \
  if constexpr (requires { out.member; }) TakeOption(#member, given, out.member)

namespace lossd::kernels {
namespace {

// Takes whichever of the losses' options this one has.
template <typename Options>
Objective Fill(NamedOptions& given) {
  Options out;
  LOSSD_OPTION(average_log_prob);
  LOSSD_OPTION(beta);
  LOSSD_OPTION(delta);
  LOSSD_OPTION(desirable_weight);
  LOSSD_OPTION(discopop_tau);
  LOSSD_OPTION(epsilon_high);
  LOSSD_OPTION(epsilon_low);
  LOSSD_OPTION(gamma);
  LOSSD_OPTION(hard_weight);
  LOSSD_OPTION(importance_sampling_level);
  LOSSD_OPTION(label_smoothing);
  LOSSD_OPTION(loss_type);
  LOSSD_OPTION(max_completion_length);
  LOSSD_OPTION(nll_weight);
  LOSSD_OPTION(reduction);
  LOSSD_OPTION(reverse);
  LOSSD_OPTION(sapo_temperature_neg);
  LOSSD_OPTION(sapo_temperature_pos);
  LOSSD_OPTION(soft_weight);
  LOSSD_OPTION(temperature);
  LOSSD_OPTION(token_scaling);
  LOSSD_OPTION(undesirable_weight);
  LOSSD_OPTION(use_bias_correction_kl);
  LOSSD_OPTION(vespo_k_neg);
  LOSSD_OPTION(vespo_k_pos);
  LOSSD_OPTION(vespo_lambda_neg);
  LOSSD_OPTION(vespo_lambda_pos);
  LOSSD_OPTION(z_loss);
  return out;
}

constexpr std::pair<std::string_view, Objective (*)(NamedOptions&)> kLosses[] = {
    {"cosine", Fill<Cosine>}, {"cpo", Fill<Cpo>},     {"cross_entropy", Fill<CrossEntropy>},
    {"dpo", Fill<Dpo>},       {"grpo", Fill<Grpo>},   {"jsd", Fill<Jsd>},
    {"kl", Fill<Kl>},         {"kto", Fill<Kto>},     {"log_probs", Fill<LogProbs>},
    {"orpo", Fill<Orpo>},     {"simpo", Fill<SimPo>}, {"tvd", Fill<Tvd>},
};
static_assert(std::size(kLosses) == std::variant_size_v<Objective>);

}  // namespace

absl::StatusOr<Objective> MakeObjective(std::string_view loss, NamedOptions options) {
  for (const auto& [name, fill] : kLosses) {
    if (name != loss) continue;
    const Objective objective = fill(options);
    ABSL_RETURN_IF_ERROR(CheckAllTaken(loss, options));
    return objective;
  }
  return absl::InvalidArgumentError(absl::StrFormat("there is no loss %s", loss));
}

}  // namespace lossd::kernels
