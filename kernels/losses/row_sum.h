#ifndef LOSSD_KERNELS_LOSSES_ROW_SUM_H_
#define LOSSD_KERNELS_LOSSES_ROW_SUM_H_

#include <cstdint>
#include <functional>

#include "absl/status/statusor.h"
#include "lossd/kernels/losses/batch_reader.h"
#include "lossd/kernels/losses/plan.h"

namespace lossd::kernels {

// The part shared by losses of the form
//   sum over live rows of (row_weight * value + entropy_weight * entropy) / denominator.
class RowSum {
 public:
  // Takes the row weights and, if `with_entropy`, the entropy weights. Sets plan's weights.
  static absl::StatusOr<RowSum> Take(BatchReader& batch, double denominator, bool with_entropy,
                                     Plan& plan);

  // The row-weighted sum of value(work row), and the denominator.
  Metric Total(const Scores& scores, const std::function<double(int64_t)>& value) const;

  // The loss, for that value.
  double Loss(const Scores& scores, const std::function<double(int64_t)>& value) const;

 private:
  double RowWeight(int32_t input_row) const {
    return row_weights_ ? (*row_weights_)[input_row] : 1;
  }

  OptionalSpan<float> row_weights_;
  OptionalSpan<float> entropy_weights_;
  double denominator_ = 1;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_ROW_SUM_H_
