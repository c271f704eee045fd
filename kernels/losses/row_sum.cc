#include "lossd/kernels/losses/row_sum.h"

#include "absl/status/status_macros.h"

namespace lossd::kernels {

absl::StatusOr<RowSum> RowSum::Take(BatchReader& batch, double denominator, bool with_entropy,
                                    Plan& plan) {
  RowSum sum;
  sum.denominator_ = denominator;
  ABSL_ASSIGN_OR_RETURN(sum.row_weights_, batch.TakePerRow<float>("row_weights"));
  if (with_entropy) {
    ABSL_ASSIGN_OR_RETURN(sum.entropy_weights_, batch.TakePerRow<float>("entropy_weights"));
  }
  std::vector<float>& weights = plan.weights.emplace();
  for (const int32_t row : plan.rows.source) {
    double weight = sum.RowWeight(row);
    if (sum.entropy_weights_) {  // Two gradients share the row of G, so each is weighed there.
      plan.value_weights.push_back(static_cast<float>(weight));
      plan.entropy_weights.push_back((*sum.entropy_weights_)[row]);
      weight = 1;
    }
    weights.push_back(static_cast<float>(weight / denominator));
  }
  return sum;
}

Metric RowSum::Total(const Scores& scores, const std::function<double(int64_t)>& value) const {
  Metric total = {.count = denominator_};
  for (int64_t i = 0; i < scores.rows.size(); ++i) {
    total.sum += RowWeight(scores.rows.source[i]) * value(i);
  }
  return total;
}

double RowSum::Loss(const Scores& scores, const std::function<double(int64_t)>& value) const {
  double sum = Total(scores, value).sum;
  for (int64_t i = 0; entropy_weights_ && i < scores.rows.size(); ++i) {
    sum += double{(*entropy_weights_)[scores.rows.source[i]]} * scores.student[i].entropy;
  }
  return sum / denominator_;
}

}  // namespace lossd::kernels
