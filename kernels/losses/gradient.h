// The last pass of every row function.

#ifndef LOSSD_KERNELS_LOSSES_GRADIENT_H_
#define LOSSD_KERNELS_LOSSES_GRADIENT_H_

#include <array>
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

// The squares of smaller entries than this have underflowed. It is added, so that a NaN stays.
inline constexpr float kMinThreshold = 1e-18f;

// Stores gradient(column) as a row of SplitRows.
template <typename Row, typename Gradient>
LOSSD_INLINE void WriteSplit(Row& row, Gradient gradient, RowStats& stats) {
  const auto [squares] = Sum<1, Writes::kStudent>(row, [&](auto& column) {
    column.student = gradient(column);
    return std::array{column.student * column.student};
  });
  const float threshold = sqrtf(squares) / kNormOverThreshold + kMinThreshold;
  stats.grad_excess = row.WriteSplit(kLargestFp8 / threshold);
  stats.grad_factor = threshold / kLargestFp8;
}

// Writes the row of G, given slope(column) = d value / du and the student's softmax and entropy.
// Adds the entropy's gradient, if that has a weight, and goes back through the head's map.
// Sets the stats' grad_factor and grad_excess. `ignores_shift` says that adding a number to every u
// leaves the value as it is.
template <typename Row, typename Slope>
LOSSD_INLINE void WriteGradient(const ScoreArgs& args, const RowInputs& in, Row& row,
                                const Softmax& softmax, RowStats& stats, bool ignores_shift,
                                Slope slope) {
  if (args.grad == nullptr) return;
  const bool sums_to_zero = ignores_shift && args.student_map.softcap == 0;
  const bool split = args.precision == Precision::kFast;
  const bool narrow_range = args.grad_dtype == DType::kFloat16;
  const bool plain = args.entropy_weights == nullptr && args.student_map.has_unit_slope();
  if (split && plain) return WriteSplit(row, slope, stats);
  if (plain && !narrow_range) {
    stats.grad_excess = row.Write(slope, sums_to_zero);
    return;
  }

  const auto gradient = [&](const auto& column) {
    auto sum = in.value_weight * slope(column);
    if (in.entropy_weight != 0) {
      const auto log_q = softmax.LogProb(column.student);
      sum -= in.entropy_weight * softmax.sharpness * Exp(log_q) * (log_q + stats.entropy);
    }
    return sum * args.student_map.Slope(column.student);
  };
  if (split) return WriteSplit(row, gradient, stats);
  float scale = 1;
  if (narrow_range) {
    // A power of two brings the row's largest entry near the top of fp16's range.
    const float largest = MaxAbs(row, gradient);
    if (largest <= FLT_MAX) scale = ldexpf(1, 14 - ilogbf(Max(largest, 1e-30f)));
    stats.grad_factor = 1 / scale;
  }
  stats.grad_excess =
      row.Write([&](const auto& column) { return gradient(column) * scale; }, sums_to_zero);
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_GRADIENT_H_
