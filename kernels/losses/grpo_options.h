#ifndef LOSSD_KERNELS_LOSSES_GRPO_OPTIONS_H_
#define LOSSD_KERNELS_LOSSES_GRPO_OPTIONS_H_

#include <cstdint>
#include <limits>

#include "absl/status/statusor.h"
#include "lossd/kernels/objective.h"

namespace lossd::kernels {

// Grpo's options, checked, with the loss type taken apart and the defaults filled in.
struct GrpoOptions {
  enum class Surrogate : uint8_t { kClipped, kCispo, kSapo, kVespo };
  // What a token's term is divided by.
  enum class Mean : uint8_t { kTokens, kSequences, kSequencesAndLength, kSequencesAndMaxLength };

  // A setting that depends on the advantage's sign.
  struct Signed {
    double positive, negative;
  };

  Surrogate surrogate = Surrogate::kClipped;
  Mean mean = Mean::kTokens;
  bool sequence_level = false;
  bool bias_correction = false;
  double beta = 0;
  double epsilon_low = 0.2;
  double epsilon_high = 0.2;
  double delta = std::numeric_limits<double>::infinity();
  double max_length = 1;
  Signed sapo_temperature = {1, 1.05};
  Signed vespo_k = {2, 3};
  Signed vespo_lambda = {3, 2};
};

absl::StatusOr<GrpoOptions> CheckGrpoOptions(const Grpo& given);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_GRPO_OPTIONS_H_
