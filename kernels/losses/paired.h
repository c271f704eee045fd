// The frame of every paired loss: mean over pairs of a formula + nll_weight * NLL of the chosen.

#ifndef LOSSD_KERNELS_LOSSES_PAIRED_H_
#define LOSSD_KERNELS_LOSSES_PAIRED_H_

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/kernels/losses/batch_reader.h"
#include "lossd/kernels/losses/dual.h"
#include "lossd/kernels/losses/plan.h"

namespace lossd::kernels {

struct PairSide {
  Dual log_prob;     // Summed or averaged over the sequence.
  double reference;  // Likewise; 0 without a reference.
  double length;
};

struct PairTerm {
  Dual loss;
  std::vector<double> metrics;  // One for each of PairedLoss::metric_names.
};

// A sequence's reward is beta * (log_prob - reference).
struct PairedLoss {
  double beta;
  double nll_weight;
  bool average;
  bool takes_reference = false;
  std::vector<std::string> metric_names;
  std::function<PairTerm(const PairSide& chosen, const PairSide& rejected)> formula;
};

absl::StatusOr<Plan> PlanPaired(const PairedLoss& loss, BatchReader& batch);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_PAIRED_H_
