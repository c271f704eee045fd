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

  // Whether G is MissFactor (q - one_hot), and Stats has no use for its last argument unless that
  // is the sum of the logits. A back end may then score the row without visiting it.
  constexpr bool is_plain() const { return true; }

  LOSSD_INLINE float MissFactor(const ScoreArgs& /*args*/, const RowInputs& /*in*/,
                                float /*log_prob*/) const {
    return -sharpness;
  }

  LOSSD_INLINE RowStats Stats(const ScoreArgs& args, const RowInputs& in, const Softmax& softmax,
                              float entropy, float logit_sum) const {
    const float log_prob = softmax.LabelLogProb(in);
    return {.value = log_prob,
            .log_prob = log_prob,
            .entropy = entropy,
            .mean_logit = logit_sum / static_cast<float>(args.vocab),
            .prediction = softmax.argmax};
  }

  template <typename Row>
  LOSSD_INLINE RowStats operator()(const ScoreArgs& args, const RowInputs& in, Row& row) const {
    const Softmax softmax = StudentSoftmax(in, row, sharpness);
    const auto sums = Sum<2>(row, [&](auto& column) {
      const auto log_q = softmax.LogProb(column.student);
      return std::array{Exp(log_q) * log_q, column.student};
    });
    RowStats stats = Stats(args, in, softmax, -sums[0], sums[1]);

    const float of_miss = MissFactor(args, in, stats.log_prob);
    const MinusOneHot minus_one_hot(in.label, stats.log_prob);
    const auto slope = [&](const auto& column) {
      return of_miss * minus_one_hot(Exp(softmax.LogProb(column.student)), column);
    };
    WriteGradient(args, in, row, softmax, stats, /*ignores_shift=*/true, slope);
    return stats;
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_LOG_PROB_ROW_H_
