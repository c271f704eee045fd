// What a loss tells the engine: which rows to score, how, and how scores become a loss.

#ifndef LOSSD_KERNELS_LOSSES_PLAN_H_
#define LOSSD_KERNELS_LOSSES_PLAN_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/kernels/api/batch.h"
#include "lossd/kernels/losses/batch_reader.h"
#include "lossd/kernels/losses/classes.h"
#include "lossd/kernels/losses/report.h"
#include "lossd/kernels/losses/row.h"
#include "lossd/kernels/losses/row_function.h"
#include "lossd/kernels/losses/spans.h"
#include "lossd/kernels/losses/top_tokens.h"
#include "lossd/kernels/objective.h"

namespace lossd::kernels {

// The rows that the engine scores. An ignored input row has none; one with two labels has two.
struct WorkRows {
  int64_t input_rows = 0;
  std::vector<int32_t> source;  // The input row of each, never falling.
  std::vector<int32_t> labels;  // Empty if there are none.

  int64_t size() const { return std::ssize(source); }

  // A series over the input rows, from value(work row). A row with two labels shows its first.
  template <typename T = float, typename Value>
  std::vector<T> Series(Value value) const {
    std::vector<T> series(input_rows, std::is_integral_v<T> ? -1 : 0);
    for (int64_t i = size() - 1; i >= 0; --i) series[source[i]] = static_cast<T>(value(i));
    return series;
  }
};

// What the row function found, for each work row.
struct Scores {
  const WorkRows& rows;
  std::span<const RowStats> student;
  std::span<const RowStats> reference;  // Empty without Plan::reference.
};

struct Plan {
  WorkRows rows;
  bool labelled = false;
  RowFunction function;
  // If set, the teacher head is scored on its own, by this.
  std::optional<LogProbRow> reference;
  // If set, these stand in for a teacher head.
  std::optional<TopTokens> top_tokens;
  // If set, the teacher has another tokenizer, and each work row has its place in `spans`.
  std::shared_ptr<const Classes> classes;  // Or null.
  std::vector<SpanRow> spans;
  // By work row, and empty for none. With entropy weights both are given; see ScoreArgs.
  std::vector<float> row_weights;
  std::vector<float> entropy_weights;
  std::span<const float> class_weights;

  // The metrics and series that come straight from the rows. PlanLoss adds those of every loss.
  std::map<std::string, Tally> metrics;
  std::map<std::string, Quantity> series;

  // The gradient is the sum over work rows of weight * G. A loss that is a sum over rows knows its
  // weights before any row is scored, and gives these three; see SumRows.
  std::optional<std::vector<float>> weights;
  RowFormula formula;
  double denominator = 1;

  // Any other fills in the loss, its own metrics and the zeroed weights, on the host.
  std::function<void(const Scores&, LossResult&, std::span<float> weights)> reduce;
};

// Checks the options and the batch. The plan points into the batch.
absl::StatusOr<Plan> PlanLoss(const Objective& objective, BatchReader& batch);

// The whole result, on the host. Sets `weights` unless the plan had them.
LossResult Reduce(const Plan& plan, const Scores& scores, std::span<float> weights);

// Makes `plan`, which has its rows, a loss of the form
//   sum over live rows of (row_weight * term + entropy_weight * entropy) / denominator.
// Takes the row weights and, if `with_entropy`, the entropy weights.
absl::Status SumRows(BatchReader& batch, double denominator, bool with_entropy, Plan& plan);

// The rows whose label is live, or all rows if there are no labels.
WorkRows LiveRows(const BatchReader& batch, const OptionalSpan<int64_t>& labels);

// Each is in its loss's file.
absl::StatusOr<Plan> PlanFor(const Jsd& options, BatchReader& batch);
absl::StatusOr<Plan> PlanFor(const Kl& options, BatchReader& batch);
absl::StatusOr<Plan> PlanFor(const Tvd& options, BatchReader& batch);
absl::StatusOr<Plan> PlanFor(const Cosine& options, BatchReader& batch);
absl::StatusOr<Plan> PlanFor(const CrossEntropy& options, BatchReader& batch);
absl::StatusOr<Plan> PlanFor(const LogProbs& options, BatchReader& batch);
absl::StatusOr<Plan> PlanFor(const Dpo& options, BatchReader& batch);
absl::StatusOr<Plan> PlanFor(const Orpo& options, BatchReader& batch);
absl::StatusOr<Plan> PlanFor(const SimPo& options, BatchReader& batch);
absl::StatusOr<Plan> PlanFor(const Cpo& options, BatchReader& batch);
absl::StatusOr<Plan> PlanFor(const Kto& options, BatchReader& batch);
absl::StatusOr<Plan> PlanFor(const Grpo& options, BatchReader& batch);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_PLAN_H_
