// The last pass of every row function.

#ifndef LOSSD_KERNELS_LOSSES_GRADIENT_H_
#define LOSSD_KERNELS_LOSSES_GRADIENT_H_

#include <cfloat>
#include <cmath>

#include "lossd/kernels/losses/lanes.h"
#include "lossd/kernels/losses/reductions.h"
#include "lossd/kernels/losses/row.h"

namespace lossd::kernels {

// q - [column is the label], with q - 1 formed as expm1(log q) so that it does not cancel.
class MinusOneHot {
 public:
  LOSSD_INLINE MinusOneHot(int label, float label_log_prob)
      : label_(static_cast<float>(label)), at_label_(Expm1(label_log_prob)) {}

  template <typename F>
  LOSSD_INLINE F operator()(F q, const Column<F>& column) const {
    return Select(column.index == label_, F(at_label_), q);
  }

 private:
  float label_;
  float at_label_;
};

// Writes the row of G, given slope(column) = d value / du and the student's softmax and entropy.
// Adds the entropy's gradient, if that has a weight, and goes back through the head's map.
// Returns RowStats::grad_factor.
template <typename Row, typename Slope>
LOSSD_INLINE float WriteGradient(const ScoreArgs& args, const RowInputs& in, Row& row,
                                 const Softmax& softmax, float entropy, Slope slope) {
  if (args.grad == nullptr) return 1;
  const bool narrow_range = args.grad_dtype == DType::kFloat16;
  if (!narrow_range && args.entropy_weights == nullptr && args.student_map.has_unit_slope()) {
    row.Write(slope);
    return 1;
  }

  const auto gradient = [&](const auto& column) {
    auto sum = in.value_weight * slope(column);
    if (in.entropy_weight != 0) {
      const auto log_q = softmax.LogProb(column.student);
      sum -= in.entropy_weight * softmax.sharpness * Exp(log_q) * (log_q + entropy);
    }
    return sum * args.student_map.Slope(column.student);
  };
  float scale = 1;
  float factor = 1;
  if (narrow_range) {
    // A power of two brings the row's largest entry near the top of fp16's range.
    const float largest = MaxAbs(row, gradient);
    if (largest <= FLT_MAX) scale = ldexpf(1, 14 - ilogbf(Max(largest, 1e-30f)));
    factor = 1 / scale;
  }
  row.Write([&](const auto& column) { return gradient(column) * scale; });
  return factor;
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_GRADIENT_H_
