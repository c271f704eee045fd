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

  float smoothing;
  float z_loss;
  float ce_factor;
  float class_weight_sum;
  bool token_scaling;

  template <typename Row>
  LOSSD_INLINE RowStats operator()(const ScoreArgs& args, const RowInputs& in, Row& row) const {
    const auto class_weight = [&](const auto& column) {
      using F = LanesOf<decltype(column)>;
      return args.class_weights != nullptr ? column.Load(args.class_weights) : F(1.f);
    };
    const Softmax softmax = StudentSoftmax(row, 1);
    const auto sums = Sum<2>(row, [&](auto& column) {
      const auto log_q = softmax.LogProb(column.student);
      return std::array{Exp(log_q) * log_q, class_weight(column) * log_q};
    });
    const float log_prob = softmax.LabelLogProb(in);
    const float on_label = (1 - smoothing) * class_weight(Column<float>{in.label, 0, 0, 0});
    const float spread = smoothing / static_cast<float>(args.vocab);
    RowStats stats = {.value = -on_label * log_prob - (smoothing != 0 ? spread * sums[1] : 0),
                      .log_prob = log_prob,
                      .log_sum_exp = softmax.LogSumExp(),
                      .entropy = -sums[0],
                      .prediction = softmax.argmax};

    const float s = token_scaling ? Exp(log_prob) : 1;
    const float of_miss = s * ce_factor * on_label;
    const float of_weight = s * ce_factor * spread;
    const float of_q = of_weight * class_weight_sum + s * 2 * z_loss * stats.log_sum_exp;
    const MinusOneHot minus_one_hot(in.label, log_prob);
    const auto slope = [&](const auto& column) {
      const auto q = Exp(softmax.LogProb(column.student));
      return of_miss * minus_one_hot(q, column) + of_q * q - of_weight * class_weight(column);
    };
    stats.grad_factor = WriteGradient(args, in, row, softmax, stats.entropy, slope);
    return stats;
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_CROSS_ENTROPY_ROW_H_
