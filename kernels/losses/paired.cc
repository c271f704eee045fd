#include "lossd/kernels/losses/paired.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "lossd/kernels/losses/options.h"
#include "lossd/kernels/losses/sequences.h"

namespace lossd::kernels {
namespace {

// The live rows, and those that only the NLL term scores. Returns the NLL's work rows in nll_rows.
WorkRows PairedRows(const BatchReader& batch, std::span<const int64_t> labels,
                    std::span<const int64_t> nll_labels, int64_t chosen_rows,
                    std::vector<int32_t>& nll_rows) {
  WorkRows rows = {.input_rows = batch.rows()};
  const auto add = [&](int32_t row, int64_t label) {
    rows.source.push_back(row);
    rows.labels.push_back(static_cast<int32_t>(label));
  };
  for (int32_t row = 0; row < batch.rows(); ++row) {
    if (batch.IsLive(labels[row])) add(row, labels[row]);
    if (row >= chosen_rows || !batch.IsLive(nll_labels[row])) continue;
    if (nll_labels[row] != labels[row]) add(row, nll_labels[row]);
    nll_rows.push_back(static_cast<int32_t>(rows.size() - 1));
  }
  return rows;
}

struct PairedReducer {
  PairedLoss loss;
  Sequences sequences;
  Reference reference;
  std::vector<int32_t> nll_rows;
  double pair_count = 1;
  double nll_count = 1;

  void operator()(const Scores& scores, LossResult& result, std::span<float> weights) const {
    const std::vector<SequenceScore> scored =
        ScoreSequences(scores, sequences, reference, loss.average);
    auto& metrics = result.metrics;
    for (const char* name :
         {"chosen_log_prob", "rejected_log_prob", "chosen_reward", "rejected_reward",
          "chosen_logit", "rejected_logit", "reward_accuracy"}) {
      metrics[name] = {};
    }
    for (const std::string& name : loss.metric_names) metrics[name] = {};
    const auto account = [&](const std::string& side, size_t s, double slope) {
      for (const int32_t row : sequences[s]) {
        weights[row] = static_cast<float>(slope * scored[s].slope / pair_count);
      }
      CountSequence(side, scored[s], loss.beta, result);
    };

    Metric preference = {.count = pair_count};
    const size_t pairs = sequences.size() / 2;
    for (size_t c = 0, r = pairs; c < pairs; ++c, ++r) {
      if (sequences[c].empty() && sequences[r].empty()) continue;
      const PairTerm term =
          loss.formula({Dual::First(scored[c].log_prob), scored[c].reference, scored[c].length},
                       {Dual::Second(scored[r].log_prob), scored[r].reference, scored[r].length});
      preference.sum += term.loss.value;
      account("chosen", c, term.loss.by_first);
      account("rejected", r, term.loss.by_second);
      metrics["reward_accuracy"].Add(scored[c].Reward(loss.beta) > scored[r].Reward(loss.beta));
      for (size_t i = 0; i < term.metrics.size(); ++i) {
        metrics[loss.metric_names[i]].Add(term.metrics[i]);
      }
    }

    Metric nll = {.count = nll_count};
    for (const int32_t row : nll_rows) {
      nll.sum -= scores.student[row].log_prob;
      weights[row] -= static_cast<float>(loss.nll_weight / nll_count);
    }
    result.loss = preference.sum / pair_count + loss.nll_weight * nll.sum / nll_count;
    metrics["preference_loss"] = preference;
    metrics["nll_loss"] = nll;
    ReportSequences(scored, loss.beta, result);
  }
};

}  // namespace

absl::StatusOr<Plan> PlanPaired(const PairedLoss& loss, BatchReader& batch) {
  ABSL_RETURN_IF_ERROR(CheckNotNegative("nll_weight", loss.nll_weight));
  ABSL_ASSIGN_OR_RETURN(const auto labels, Required("labels", batch.TakeLabels()));
  ABSL_ASSIGN_OR_RETURN(const auto offsets, batch.TakeSequenceOffsets());
  const int64_t count = std::ssize(offsets) - 1;
  if (count % 2 != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a paired loss needs an even number of sequences, chosen then rejected, but there are %d",
        count));
  }
  OptionalSpan<int64_t> nll_labels;
  if (loss.nll_weight != 0) {
    ABSL_ASSIGN_OR_RETURN(nll_labels, batch.TakeLabels("nll_labels"));
  }

  PairedReducer reducer = {.loss = loss};
  Plan plan = {.rows = PairedRows(batch, labels, nll_labels.value_or(labels), offsets[count / 2],
                                  reducer.nll_rows),
               .labelled = true,
               .function = LogProbRow{}};
  reducer.sequences = GroupRows(plan.rows, labels, offsets);
  if (loss.takes_reference) {
    ABSL_ASSIGN_OR_RETURN(reducer.reference, Reference::Take(batch, LogProbRow{}, count, plan));
  }
  ABSL_ASSIGN_OR_RETURN(reducer.pair_count, batch.TakeDenominator("sequences", count / 2.0));
  reducer.nll_count = std::max<double>(std::ssize(reducer.nll_rows), 1);
  if (loss.nll_weight != 0) {
    ABSL_ASSIGN_OR_RETURN(reducer.nll_count,
                          batch.TakeDenominator("nll_tokens", std::ssize(reducer.nll_rows)));
  }
  plan.reduce = std::move(reducer);
  return plan;
}

}  // namespace lossd::kernels
