// The losses and their options. docs/losses.md has the formulas, ranges and defaults. An option is
// std::optional where some variants of its loss must refuse it.

#ifndef LOSSD_KERNELS_OBJECTIVE_H_
#define LOSSD_KERNELS_OBJECTIVE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "absl/status/statusor.h"
#include "lossd/kernels/named_options.h"

namespace lossd::kernels {

struct Distillation {
  double temperature = 1;
  double soft_weight = 1;
  double hard_weight = 0;
};

struct Jsd : Distillation {
  double beta = 0.5;
};

struct Kl : Distillation {
  bool reverse = false;
};

struct Tvd : Distillation {};

struct Cosine : Distillation {
  double beta = 1;
};

struct CrossEntropy {
  double label_smoothing = 0;
  double z_loss = 0;
  bool token_scaling = false;
  std::string reduction = "mean";
};

struct LogProbs {
  double temperature = 1;
};

struct Dpo {
  double beta = 0.1;
  std::string loss_type = "sigmoid";
  double label_smoothing = 0;
  std::optional<double> discopop_tau;
  bool average_log_prob = false;
  double nll_weight = 0;
};

struct Orpo {
  double beta = 0.1;
  double nll_weight = 1;
};

struct SimPo {
  double beta = 0.1;
  double gamma = 0.5;
  double label_smoothing = 0;
  double nll_weight = 0;
};

struct Cpo {
  double beta = 0.1;
  double label_smoothing = 0;
  bool average_log_prob = false;
  double nll_weight = 1;
};

struct Kto {
  double beta = 0.1;
  double desirable_weight = 1;
  double undesirable_weight = 1;
  bool average_log_prob = false;
};

struct Grpo {
  std::string loss_type = "dapo";
  double beta = 0.04;
  double temperature = 1;
  std::optional<double> epsilon_low;
  std::optional<double> epsilon_high;
  std::optional<double> delta;
  std::string importance_sampling_level = "token";
  bool use_bias_correction_kl = false;
  std::optional<int64_t> max_completion_length;
  std::optional<double> sapo_temperature_pos;
  std::optional<double> sapo_temperature_neg;
  std::optional<double> vespo_k_pos;
  std::optional<double> vespo_lambda_pos;
  std::optional<double> vespo_k_neg;
  std::optional<double> vespo_lambda_neg;
};

using Objective =
    std::variant<Jsd, Kl, Tvd, Cosine, CrossEntropy, LogProbs, Dpo, Orpo, SimPo, Cpo, Kto, Grpo>;

// The loss of that name, such as "cross_entropy", with these options in place of its defaults.
// INVALID_ARGUMENT for a name that it does not know.
absl::StatusOr<Objective> MakeObjective(std::string_view loss, NamedOptions options);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_OBJECTIVE_H_
