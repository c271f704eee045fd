#include "lossd/kernels/engine/report.h"

#include <array>
#include <ranges>
#include <variant>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"

namespace lossd::kernels {

// Runs the loss on no rows, so that there is no second list to keep in step with its reducer.
absl::StatusOr<ReportNames> NameReport(const Objective& objective,
                                       std::span<const std::string> inputs, bool has_teacher) {
  Batch batch;
  for (const std::string& name : inputs) {
    const size_t size = name == "sequence_offsets" || name == "class_weights" ? 1 : 0;
    batch.inputs[name] =
        HoldsIntegers(name) ? Values(std::vector<int64_t>(size)) : Values(std::vector<float>(size));
  }
  BatchReader reader(batch, /*rows=*/0, /*vocab=*/1, /*teacher_vocab=*/has_teacher ? 1 : 0);
  ABSL_ASSIGN_OR_RETURN(const Plan plan, PlanLoss(objective, reader));
  const LossResult result = Reduce(plan, {plan.rows}, {});
  const auto names = [](const auto& map) {
    const auto keys = std::views::keys(map);
    return std::vector<std::string>(keys.begin(), keys.end());
  };
  return ReportNames{names(result.metrics), names(result.per_row), names(result.per_sequence)};
}

std::vector<float> Flatten(const LossResult& result) {
  std::vector<float> report;
  const auto append = [&](const auto& values) {
    for (const auto value : values) report.push_back(static_cast<float>(value));
  };
  append(std::array{result.loss, static_cast<double>(result.live_rows)});
  for (const auto& [name, metric] : result.metrics) append(std::array{metric.sum, metric.count});
  for (const auto& [name, values] : result.per_row) std::visit(append, values);
  for (const auto& [name, values] : result.per_sequence) std::visit(append, values);
  return report;
}

ReportArgs ReportArgsOf(const Job& job, float* out) {
  const Plan& plan = job.plan();
  const Job::Arrays& arrays = job.arrays();
  CHECK(plan.metrics.size() < ReportArgs::kMaxEntries &&
        plan.series.size() <= ReportArgs::kMaxEntries);
  ReportArgs args = {.rows = {plan.formula, arrays.stats, arrays.labels, arrays.top_best,
                              arrays.row_weights, arrays.entropy_weights, arrays.spans},
                     .work_rows = job.shapes().rows,
                     .input_rows = job.shapes().input_rows,
                     .starts = arrays.starts,
                     .denominator = plan.denominator,
                     .out = out};
  args.tallies[args.tally_count++] = {Quantity::kTerm, /*weighted=*/true};
  for (const auto& [name, tally] : plan.metrics) args.tallies[args.tally_count++] = tally;
  for (const auto& [name, quantity] : plan.series) args.series[args.series_count++] = quantity;
  return args;
}

}  // namespace lossd::kernels
