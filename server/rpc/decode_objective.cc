#include "lossd/server/rpc/decode.h"

// Copies an optional field of `in` to the member of `out` that has its name, if it is set.
#define LOSSD_COPY(field) \
  if (in.has_##field()) out.field = in.field()

namespace lossd::server {
namespace {

template <typename Options, typename Message>
Options DecodeDistillation(const Message& in) {
  Options out;
  LOSSD_COPY(temperature);
  LOSSD_COPY(soft_weight);
  LOSSD_COPY(hard_weight);
  if constexpr (requires { in.beta(); }) {
    LOSSD_COPY(beta);
  }
  if constexpr (requires { in.reverse(); }) out.reverse = in.reverse();
  return out;
}

kernels::CrossEntropy Decode(const v1::CrossEntropy& in) {
  kernels::CrossEntropy out = {.token_scaling = in.token_scaling()};
  LOSSD_COPY(label_smoothing);
  LOSSD_COPY(z_loss);
  LOSSD_COPY(reduction);
  return out;
}

kernels::LogProbs Decode(const v1::LogProbs& in) {
  kernels::LogProbs out;
  LOSSD_COPY(temperature);
  return out;
}

kernels::Dpo Decode(const v1::Dpo& in) {
  kernels::Dpo out = {.average_log_prob = in.average_log_prob()};
  LOSSD_COPY(beta);
  LOSSD_COPY(loss_type);
  LOSSD_COPY(label_smoothing);
  LOSSD_COPY(discopop_tau);
  LOSSD_COPY(nll_weight);
  return out;
}

kernels::Orpo Decode(const v1::Orpo& in) {
  kernels::Orpo out;
  LOSSD_COPY(beta);
  LOSSD_COPY(nll_weight);
  return out;
}

kernels::SimPo Decode(const v1::SimPo& in) {
  kernels::SimPo out;
  LOSSD_COPY(beta);
  LOSSD_COPY(gamma);
  LOSSD_COPY(label_smoothing);
  LOSSD_COPY(nll_weight);
  return out;
}

kernels::Cpo Decode(const v1::Cpo& in) {
  kernels::Cpo out = {.average_log_prob = in.average_log_prob()};
  LOSSD_COPY(beta);
  LOSSD_COPY(label_smoothing);
  LOSSD_COPY(nll_weight);
  return out;
}

kernels::Kto Decode(const v1::Kto& in) {
  kernels::Kto out = {.average_log_prob = in.average_log_prob()};
  LOSSD_COPY(beta);
  LOSSD_COPY(desirable_weight);
  LOSSD_COPY(undesirable_weight);
  return out;
}

kernels::Grpo Decode(const v1::Grpo& in) {
  kernels::Grpo out = {.use_bias_correction_kl = in.use_bias_correction_kl()};
  LOSSD_COPY(loss_type);
  LOSSD_COPY(beta);
  LOSSD_COPY(temperature);
  LOSSD_COPY(epsilon_low);
  LOSSD_COPY(epsilon_high);
  LOSSD_COPY(delta);
  LOSSD_COPY(importance_sampling_level);
  LOSSD_COPY(max_completion_length);
  LOSSD_COPY(sapo_temperature_pos);
  LOSSD_COPY(sapo_temperature_neg);
  LOSSD_COPY(vespo_k_pos);
  LOSSD_COPY(vespo_lambda_pos);
  LOSSD_COPY(vespo_k_neg);
  LOSSD_COPY(vespo_lambda_neg);
  return out;
}

}  // namespace

std::string LossName(const v1::Objective& objective) {
  const auto* field = v1::Objective::descriptor()->FindFieldByNumber(objective.kind_case());
  return field != nullptr ? std::string(field->name()) : "unknown";
}

absl::StatusOr<kernels::Objective> DecodeObjective(const v1::Objective& objective) {
  if (objective.has_jsd()) return DecodeDistillation<kernels::Jsd>(objective.jsd());
  if (objective.has_kl()) return DecodeDistillation<kernels::Kl>(objective.kl());
  if (objective.has_tvd()) return DecodeDistillation<kernels::Tvd>(objective.tvd());
  if (objective.has_cosine()) return DecodeDistillation<kernels::Cosine>(objective.cosine());
  if (objective.has_cross_entropy()) return Decode(objective.cross_entropy());
  if (objective.has_log_probs()) return Decode(objective.log_probs());
  if (objective.has_dpo()) return Decode(objective.dpo());
  if (objective.has_orpo()) return Decode(objective.orpo());
  if (objective.has_simpo()) return Decode(objective.simpo());
  if (objective.has_cpo()) return Decode(objective.cpo());
  if (objective.has_kto()) return Decode(objective.kto());
  if (objective.has_grpo()) return Decode(objective.grpo());
  return absl::InvalidArgumentError("the header has no objective");
}

}  // namespace lossd::server
