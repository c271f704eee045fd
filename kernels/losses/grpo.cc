// The GRPO family: a mean over tokens of a policy surrogate plus beta times a KL penalty. A token's
// term depends on its log-probability l and on the ratio rho to the policy that sampled it.

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/status/status_macros.h"
#include "lossd/kernels/losses/dual.h"
#include "lossd/kernels/losses/grpo_options.h"
#include "lossd/kernels/losses/plan.h"
#include "lossd/kernels/losses/sequences.h"

namespace lossd::kernels {
namespace {

using enum GrpoOptions::Surrogate;
using enum GrpoOptions::Mean;

// Exponents stop here, so that even the product of two ratios is a finite float.
Dual CappedExp(Dual x) { return Exp(AtMost(x, 40)); }

struct GrpoReducer {
  GrpoOptions options;
  Sequences sequences;
  Reference reference;
  std::span<const float> advantages;
  OptionalSpan<float> old_log_probs;
  OptionalSpan<float> row_ratios;
  OptionalSpan<float> sequence_ratios;
  double count = 1;

  double LogRatio(const Scores& scores, int32_t row) const {
    if (!old_log_probs) return 0;
    return double{scores.student[row].log_prob} - (*old_log_probs)[scores.rows.source[row]];
  }

  // VESPO's constant factor for a sequence, which takes the place of the sampling ratios.
  double VespoFactor(const Scores& scores, size_t s) const {
    const double lowest = std::log(1e-8);
    const auto clipped_log = [&](double ratio) {
      return std::clamp(std::log(ratio), lowest, 20.0);
    };
    double sum = sequence_ratios ? clipped_log((*sequence_ratios)[s]) : 0;
    for (const int32_t row : sequences[s]) {
      sum += std::clamp(LogRatio(scores, row), -20.0, 20.0);
      if (row_ratios) sum += clipped_log((*row_ratios)[scores.rows.source[row]]);
    }
    sum = std::clamp(sum, lowest, 20.0);
    const bool up = advantages[s] >= 0;
    const double k = up ? options.vespo_k.positive : options.vespo_k.negative;
    const double lambda =
        std::max(up ? options.vespo_lambda.positive : options.vespo_lambda.negative, 1e-4);
    return std::exp(lambda + k * sum - lambda * std::exp(sum));
  }

  // The surrogate, before its constant factor.
  Dual Surrogate(Dual l, Dual rho, double advantage) const {
    switch (options.surrogate) {
      case kClipped: {
        const Dual clip = AtLeast(AtMost(rho, 1 + options.epsilon_high), 1 - options.epsilon_low);
        return -AtMost(AtMost(rho, options.delta) * advantage, clip * advantage);
      }
      case kCispo:
        return -AtMost(rho, options.epsilon_high).value * advantage * l;
      case kSapo: {
        const GrpoOptions::Signed& temperature = options.sapo_temperature;
        const double t = advantage > 0 ? temperature.positive : temperature.negative;
        return -advantage * (4 / t) * Sigmoid(t * (rho - 1));
      }
      case kVespo:
        break;
    }
    return -advantage * l;
  }

  bool IsClipped(double rho, double advantage) const {
    if (options.surrogate == kCispo) return advantage > 0 && rho > options.epsilon_high;
    return options.surrogate == kClipped && ((advantage < 0 && rho < 1 - options.epsilon_low) ||
                                             (advantage > 0 && rho > 1 + options.epsilon_high));
  }

  Dual Penalty(const Scores& scores, int32_t row, Dual l, Dual rho) const {
    if (!reference.has_rows()) return 0;
    const Dual gap = reference.OfRow(scores, row) - l;
    const Dual penalty = CappedExp(gap) - gap - 1;
    return options.bias_correction ? penalty * rho : penalty;
  }

  void operator()(const Scores& scores, LossResult& result, std::span<float> weights) const {
    Metric& kl = result.metrics["kl"];
    Metric& clipped = result.metrics["clip_ratio"];
    for (size_t s = 0; s < sequences.size(); ++s) {
      if (sequences[s].empty()) continue;
      const auto length = static_cast<double>(sequences[s].size());
      const double divisor =
          count * (options.mean == kSequencesAndLength ? length : options.max_length);
      const bool vespo = options.surrogate == kVespo;
      double factor = sequence_ratios ? (*sequence_ratios)[s] : 1;
      if (vespo) factor = VespoFactor(scores, s);
      double mean_log_ratio = 0;
      for (const int32_t row : sequences[s]) mean_log_ratio += LogRatio(scores, row) / length;

      double shared_slope = 0;  // Through the sequence's ratio, to each of its tokens.
      for (const int32_t row : sequences[s]) {
        const Dual l = Dual::First(scores.student[row].log_prob);
        const Dual rho = CappedExp(
            Dual::Second(options.sequence_level ? mean_log_ratio : LogRatio(scores, row)));
        const double ratio = row_ratios && !vespo ? (*row_ratios)[scores.rows.source[row]] : 1;
        const Dual penalty = Penalty(scores, row, l, rho);
        const Dual term =
            (factor * ratio * Surrogate(l, rho, advantages[s]) + options.beta * penalty) / divisor;

        result.loss += term.value;
        weights[row] =
            static_cast<float>(term.by_first + (options.sequence_level ? 0 : term.by_second));
        if (options.sequence_level) shared_slope += term.by_second / length;
        kl.Add(penalty.value);
        clipped.Add(IsClipped(rho.value, advantages[s]));
      }
      for (const int32_t row : sequences[s]) weights[row] += static_cast<float>(shared_slope);
    }
    if (!reference.has_rows()) return;
    result.per_row["reference_log_prob"] =
        scores.rows.Series([&](int64_t i) { return reference.OfRow(scores, i); });
  }
};

}  // namespace

absl::StatusOr<Plan> PlanFor(const Grpo& options, BatchReader& batch) {
  GrpoReducer reducer;
  ABSL_ASSIGN_OR_RETURN(reducer.options, CheckGrpoOptions(options));
  ABSL_ASSIGN_OR_RETURN(const auto labels, Required("labels", batch.TakeLabels()));
  ABSL_ASSIGN_OR_RETURN(const auto offsets, batch.TakeSequenceOffsets());
  const int64_t count = std::ssize(offsets) - 1;

  const LogProbRow function = {static_cast<float>(1 / options.temperature)};
  Plan plan = {.rows = LiveRows(batch, labels), .labelled = true, .function = function};
  reducer.sequences = GroupRows(plan.rows, labels, offsets);
  ABSL_ASSIGN_OR_RETURN(reducer.reference, Reference::Take(batch, function, std::nullopt, plan));
  ABSL_ASSIGN_OR_RETURN(reducer.advantages,
                        Required("advantages", batch.Take<float>("advantages", count, "sequence")));
  ABSL_ASSIGN_OR_RETURN(reducer.old_log_probs, batch.TakePerRow<float>("old_log_probs"));
  ABSL_ASSIGN_OR_RETURN(reducer.row_ratios, batch.TakePerRow<float>("sampling_ratios"));
  ABSL_ASSIGN_OR_RETURN(reducer.sequence_ratios,
                        batch.Take<float>("sequence_sampling_ratios", count, "sequence"));
  ABSL_ASSIGN_OR_RETURN(reducer.count, reducer.options.mean == kTokens
                                           ? batch.TakeDenominator("tokens", plan.rows.size())
                                           : batch.TakeDenominator("sequences", count));
  plan.reduce = std::move(reducer);
  return plan;
}

}  // namespace lossd::kernels
