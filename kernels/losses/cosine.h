#ifndef LOSSD_KERNELS_LOSSES_COSINE_H_
#define LOSSD_KERNELS_LOSSES_COSINE_H_

#include <array>
#include <cmath>

#include "lossd/kernels/losses/distillation_row.h"
#include "lossd/kernels/losses/lanes.h"
#include "lossd/kernels/losses/reductions.h"

namespace lossd::kernels {

// beta (1 - cos(s, t)) of the logits themselves. With unit vectors s and t, 1 - cos is
// |s - t|^2 / 2, which does not cancel. A row of zeros has cosine 0 and no gradient.
struct CosineDistance {
  static constexpr bool kIgnoresShift = false;

  float beta;

  template <typename Row>
  LOSSD_INLINE Divergence operator()(Row& row, const SoftmaxPair& softmax) const {
    const auto sums = Sum<3>(row, [&](auto& column) {
      const auto log_q = softmax.student.LogProb(column.student);
      return std::array{column.student * column.student, column.teacher * column.teacher,
                        Exp(log_q) * log_q};
    });
    const bool degenerate = sums[0] == 0 || sums[1] == 0;
    const float to_student = degenerate ? 0 : 1 / sqrtf(sums[0]);
    const float to_teacher = degenerate ? 0 : 1 / sqrtf(sums[1]);

    const auto [squared] = Sum<1, Writes::kTeacher>(row, [&](auto& column) {
      column.teacher = column.student * to_student - column.teacher * to_teacher;
      return std::array{column.teacher * column.teacher};
    });
    const float distance = degenerate ? 1 + squared : squared / 2;  // A NaN stays.

    const float factor = beta * to_student / softmax.student.sharpness;
    row.template Visit<Writes::kTeacher>([&](auto& column) {
      column.teacher = factor * (column.teacher - distance * to_student * column.student);
    });
    return {.value = beta * distance, .center = 0, .entropy = -sums[2]};
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_COSINE_H_
