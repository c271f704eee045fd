#ifndef LOSSD_KERNELS_LOSSES_LOG_PROB_ROW_H_
#define LOSSD_KERNELS_LOSSES_LOG_PROB_ROW_H_

#include <array>

#include "lossd/kernels/losses/gradient.h"
#include "lossd/kernels/losses/lanes.h"
#include "lossd/kernels/losses/reductions.h"
#include "lossd/kernels/losses/row.h"

namespace lossd::kernels {

// The label's log-probability: the row function of every loss on sequences.
struct LogProbRow {
  static constexpr bool kUsesTeacher = false;

  float sharpness = 1;  // 1 / temperature

  template <typename Row>
  LOSSD_INLINE RowStats operator()(const ScoreArgs& args, const RowInputs& in, Row& row) const {
    const Softmax softmax = StudentSoftmax(row, sharpness);
    const auto sums = Sum<2>(row, [&](auto& column) {
      const auto log_q = softmax.LogProb(column.student);
      return std::array{Exp(log_q) * log_q, column.student};
    });
    const float log_prob = softmax.LabelLogProb(in);
    RowStats stats = {.value = log_prob,
                      .log_prob = log_prob,
                      .entropy = -sums[0],
                      .mean_logit = sums[1] / static_cast<float>(args.vocab),
                      .prediction = softmax.argmax};

    const MinusOneHot minus_one_hot(in.label, log_prob);
    const auto slope = [&](const auto& column) {
      return -sharpness * minus_one_hot(Exp(softmax.LogProb(column.student)), column);
    };
    stats.grad_factor = WriteGradient(args, in, row, softmax, stats.entropy, slope);
    return stats;
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_LOG_PROB_ROW_H_
