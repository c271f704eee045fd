#include "lossd/kernels/losses/grpo_options.h"

#include <map>
#include <optional>
#include <ranges>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "lossd/kernels/losses/options.h"

namespace lossd::kernels {

absl::StatusOr<GrpoOptions> CheckGrpoOptions(const Grpo& given) {
  using enum GrpoOptions::Surrogate;
  using enum GrpoOptions::Mean;
  static const std::map<std::string_view, std::pair<GrpoOptions::Surrogate, GrpoOptions::Mean>>
      types = {{"grpo", {kClipped, kSequencesAndLength}},
               {"bnpo", {kClipped, kTokens}},
               {"dapo", {kClipped, kTokens}},
               {"dr_grpo", {kClipped, kSequencesAndMaxLength}},
               {"luspo", {kClipped, kSequences}},
               {"cispo", {kCispo, kTokens}},
               {"sapo", {kSapo, kSequencesAndLength}},
               {"vespo", {kVespo, kTokens}}};
  const std::string& type = given.loss_type;
  ABSL_RETURN_IF_ERROR(CheckChoice("loss_type", type, std::views::keys(types)));
  const auto [surrogate, mean] = types.at(type);
  GrpoOptions options = {.surrogate = surrogate,
                         .mean = mean,
                         .sequence_level = given.importance_sampling_level == "sequence",
                         .bias_correction = given.use_bias_correction_kl,
                         .beta = given.beta};
  if (surrogate == kCispo)
    options.epsilon_high = 5;  // It is the cap itself, not its excess over 1.
  if (type == "dr_grpo" && !given.max_completion_length) {
    return absl::InvalidArgumentError("loss_type \"dr_grpo\" needs max_completion_length");
  }

  const auto take = [&](std::string_view name, std::optional<double> value, bool applies,
                        auto check, double& into) {
    if (!value) return absl::OkStatus();
    into = *value;
    return FirstError({CheckApplies(name, true, applies, type), check(name, *value)});
  };
  const bool clipped = surrogate == kClipped;
  const bool sapo = surrogate == kSapo;
  const bool vespo = surrogate == kVespo;
  ABSL_RETURN_IF_ERROR(FirstError({
      CheckNotNegative("beta", given.beta),
      CheckTemperature(given.temperature),
      CheckChoice("importance_sampling_level", given.importance_sampling_level,
                  {"token", "sequence"}),
      CheckApplies("importance_sampling_level \"sequence\"", options.sequence_level, clipped, type),
      take("epsilon_low", given.epsilon_low, clipped, CheckNotNegative, options.epsilon_low),
      take("epsilon_high", given.epsilon_high, clipped || surrogate == kCispo, CheckNotNegative,
           options.epsilon_high),
      take("delta", given.delta, clipped, CheckPositive, options.delta),
      take("max_completion_length", given.max_completion_length, type == "dr_grpo", CheckPositive,
           options.max_length),
      take("sapo_temperature_pos", given.sapo_temperature_pos, sapo, CheckPositive,
           options.sapo_temperature.positive),
      take("sapo_temperature_neg", given.sapo_temperature_neg, sapo, CheckPositive,
           options.sapo_temperature.negative),
      take("vespo_k_pos", given.vespo_k_pos, vespo, CheckFinite, options.vespo_k.positive),
      take("vespo_k_neg", given.vespo_k_neg, vespo, CheckFinite, options.vespo_k.negative),
      take("vespo_lambda_pos", given.vespo_lambda_pos, vespo, CheckNotNegative,
           options.vespo_lambda.positive),
      take("vespo_lambda_neg", given.vespo_lambda_neg, vespo, CheckNotNegative,
           options.vespo_lambda.negative),
  }));
  return options;
}

}  // namespace lossd::kernels
