// The row function of every loss against a teacher: soft_weight * divergence + hard_weight * NLL.

#ifndef LOSSD_KERNELS_LOSSES_DISTILLATION_ROW_H_
#define LOSSD_KERNELS_LOSSES_DISTILLATION_ROW_H_

#include <array>

#include "lossd/kernels/losses/gradient.h"
#include "lossd/kernels/losses/lanes.h"
#include "lossd/kernels/losses/reductions.h"
#include "lossd/kernels/losses/row.h"

namespace lossd::kernels {

// A divergence D of the tempered logits z is a functor (row, softmaxes) -> Divergence that leaves
// in each column's teacher slot a number h with dD/dz = h - q * center.
struct Divergence {
  float value;
  float center;
  float entropy;  // The student's, which costs least in the same pass.
};

// One column's probabilities: q is the student's and p the teacher's.
template <typename F>
struct Probabilities {
  F q, p, log_q, log_p;
};

// One column's part of a divergence. Adding any multiple of q - p to the values, or of q to the
// slopes, changes nothing; formulas use that to keep each term small when q is close to p.
template <typename F>
struct Term {
  F value;
  F slope;  // q * d value / dq
};

// The divergence that is the sum over columns of formula(Probabilities) -> Term.
template <typename Formula>
struct Pointwise {
  static constexpr bool kIgnoresShift = true;  // See WriteGradient.

  Formula formula;

  template <typename Row>
  LOSSD_INLINE Divergence operator()(Row& row, const SoftmaxPair& softmax) const {
    const auto sums = Sum<3, Writes::kTeacher>(row, [&](auto& column) {
      using F = LanesOf<decltype(column)>;
      const F log_q = softmax.student.LogProb(column.student);
      const F log_p = softmax.teacher.LogProb(column.teacher);
      const F q = Exp(log_q);
      const Term<F> term = formula(Probabilities<F>{q, Exp(log_p), log_q, log_p});
      column.teacher = term.slope;
      return std::array<F, 3>{term.value, term.slope, q * log_q};
    });
    return {.value = sums[0], .center = sums[1], .entropy = -sums[2]};
  }
};

template <typename Measure>
struct DistillationRow {
  static constexpr bool kUsesTeacher = true;

  Measure measure;
  float sharpness;  // 1 / temperature, which the hard term does not take.
  float soft_weight;
  float hard_weight;

  template <typename Row>
  LOSSD_INLINE RowStats operator()(const ScoreArgs& args, const RowInputs& in, Row& row) const {
    const SoftmaxPair softmax = BothSoftmaxes(in, row, sharpness);
    const Divergence divergence = measure(row, softmax);
    const bool labelled = in.label >= 0;
    const Softmax untempered =
        labelled && sharpness != 1 ? StudentSoftmax(row, 1) : softmax.student;
    RowStats stats = {.value = in.span.of_divergence * divergence.value + in.span.value,
                      .log_prob = labelled ? untempered.LabelLogProb(in) : 0,
                      .entropy = divergence.entropy,
                      .prediction = softmax.student.argmax,
                      .teacher_prediction = softmax.teacher.argmax};

    const float soft_factor = soft_weight * sharpness * in.span.of_divergence;
    const float hard_factor = hard_weight - soft_weight * in.span.slope;
    const auto soft = [&](const auto& column) {
      const auto q = Exp(softmax.student.LogProb(column.student));
      return soft_factor * (column.teacher - q * divergence.center);
    };
    if (hard_factor == 0) {
      WriteGradient(args, in, row, softmax.student, stats, Measure::kIgnoresShift, soft);
      return stats;
    }
    const MinusOneHot minus_one_hot(in.label, stats.log_prob);
    const auto both = [&](const auto& column) {
      const auto q = Exp(untempered.LogProb(column.student));
      return soft(column) + hard_factor * minus_one_hot(q, column);
    };
    WriteGradient(args, in, row, softmax.student, stats, Measure::kIgnoresShift, both);
    return stats;
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_DISTILLATION_ROW_H_
