#ifndef LOSSD_KERNELS_LOSSES_CROSS_ENTROPY_ROW_H_
#define LOSSD_KERNELS_LOSSES_CROSS_ENTROPY_ROW_H_

#include <array>

#include "lossd/kernels/losses/gradient.h"
#include "lossd/kernels/losses/lanes.h"
#include "lossd/kernels/losses/reductions.h"
#include "lossd/kernels/losses/row.h"

namespace lossd::kernels {

// With class weights w, smoothing e and L = log sum exp u, the value is
//   ce = -(1 - e) w_y log q_y - (e / vocab) sum_j w_j log q_j
// and G is the gradient of s (ce_factor ce + z_loss L^2), where s is 1 or the constant q_y.
struct CrossEntropyRow {
  static constexpr bool kUsesTeacher = false;
  static constexpr float sharpness = 1;

  float smoothing;
  float z_loss;
  float ce_factor;
  float class_weight_sum;
  bool token_scaling;

  // See LogProbRow.
  constexpr bool is_plain() const { return smoothing == 0 && z_loss == 0; }

  LOSSD_INLINE float Scaling(float log_prob) const { return token_scaling ? Exp(log_prob) : 1; }
  LOSSD_INLINE float Spread(const ScoreArgs& args) const {
    return smoothing / static_cast<float>(args.vocab);
  }
  LOSSD_INLINE float OnLabel(const ScoreArgs& args, const RowInputs& in) const {
    return (1 - smoothing) * (args.class_weights != nullptr ? args.class_weights[in.label] : 1);
  }

  LOSSD_INLINE float MissFactor(const ScoreArgs& args, const RowInputs& in, float log_prob) const {
    return Scaling(log_prob) * ce_factor * OnLabel(args, in);
  }

  // `weighted_sum` is sum_j w_j log q_j.
  LOSSD_INLINE RowStats Stats(const ScoreArgs& args, const RowInputs& in, const Softmax& softmax,
                              float entropy, float weighted_sum) const {
    const float log_prob = softmax.LabelLogProb(in);
    return {
        .value = -OnLabel(args, in) * log_prob - (smoothing != 0 ? Spread(args) * weighted_sum : 0),
        .log_prob = log_prob,
        .log_sum_exp = softmax.LogSumExp(),
        .entropy = entropy,
        .prediction = softmax.argmax};
  }

  template <typename Row>
  LOSSD_INLINE RowStats operator()(const ScoreArgs& args, const RowInputs& in, Row& row) const {
    const auto class_weight = [&](const auto& column) {
      using F = LanesOf<decltype(column)>;
      return args.class_weights != nullptr ? column.Load(args.class_weights) : F(1.f);
    };
    const Softmax softmax = StudentSoftmax(in, row, 1);
    const auto sums = Sum<2>(row, [&](auto& column) {
      const auto log_q = softmax.LogProb(column.student);
      return std::array{Exp(log_q) * log_q, class_weight(column) * log_q};
    });
    RowStats stats = Stats(args, in, softmax, -sums[0], sums[1]);

    const float log_prob = stats.log_prob;
    const float s = Scaling(log_prob);
    const float of_miss = MissFactor(args, in, log_prob);
    const float of_weight = s * ce_factor * Spread(args);
    const float of_q = of_weight * class_weight_sum + s * 2 * z_loss * stats.log_sum_exp;
    const MinusOneHot minus_one_hot(in.label, log_prob);
    const auto slope = [&](const auto& column) {
      const auto q = Exp(softmax.LogProb(column.student));
      return of_miss * minus_one_hot(q, column) + of_q * q - of_weight * class_weight(column);
    };
    WriteGradient(args, in, row, softmax, stats, /*ignores_shift=*/z_loss == 0, slope);
    return stats;
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_CROSS_ENTROPY_ROW_H_
