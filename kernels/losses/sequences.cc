#include "lossd/kernels/losses/sequences.h"

#include <algorithm>

#include "absl/status/status_macros.h"

namespace lossd::kernels {

absl::StatusOr<Reference> Reference::Take(BatchReader& batch, LogProbRow function,
                                          std::optional<int64_t> sequences, Plan& plan) {
  Reference reference;
  reference.from_head_ = batch.TakeTeacher();
  ABSL_ASSIGN_OR_RETURN(reference.per_row_, batch.TakePerRow<float>("reference_log_probs"));
  if (sequences) {
    ABSL_ASSIGN_OR_RETURN(reference.per_sequence_, batch.Take<float>("reference_sequence_log_probs",
                                                                     *sequences, "sequence"));
  }
  const int kinds = int{reference.from_head_} + int{reference.per_row_.has_value()} +
                    int{reference.per_sequence_.has_value()};
  if (kinds > 1) {
    return absl::InvalidArgumentError(
        "give the reference in one form only: a head, reference_log_probs or "
        "reference_sequence_log_probs");
  }
  if (reference.from_head_) plan.reference = function;
  return reference;
}

double Reference::OfRow(const Scores& scores, int64_t work_row) const {
  if (from_head_) return scores.reference[work_row].log_prob;
  return per_row_ ? (*per_row_)[scores.rows.source[work_row]] : 0;
}

Sequences GroupRows(const WorkRows& rows, std::span<const int64_t> labels,
                    std::span<const int64_t> offsets) {
  Sequences sequences(offsets.size() - 1);
  size_t sequence = 0;
  for (int32_t i = 0; i < rows.size(); ++i) {
    while (rows.source[i] >= offsets[sequence + 1]) ++sequence;
    if (rows.labels[i] == labels[rows.source[i]]) sequences[sequence].push_back(i);
  }
  return sequences;
}

std::vector<SequenceScore> ScoreSequences(const Scores& scores, const Sequences& sequences,
                                          const Reference& reference, bool average) {
  std::vector<SequenceScore> result(sequences.size());
  for (int64_t s = 0; s < std::ssize(sequences); ++s) {
    if (sequences[s].empty()) continue;
    SequenceScore& score = result[s];
    score.reference = reference.OfSequence(s);
    for (const int32_t row : sequences[s]) {
      score.log_prob += scores.student[row].log_prob;
      score.reference += reference.OfRow(scores, row);
      score.logit.Add(scores.student[row].mean_logit);
    }
    score.length = static_cast<double>(sequences[s].size());
    score.slope = average ? 1 / score.length : 1;
    score.log_prob *= score.slope;
    score.reference *= score.slope;
  }
  return result;
}

void CountSequence(const std::string& side, const SequenceScore& score, double beta,
                   LossResult& result) {
  result.metrics[side + "_log_prob"].Add(score.log_prob);
  result.metrics[side + "_reward"].Add(score.Reward(beta));
  result.metrics[side + "_logit"].sum += score.logit.sum;
  result.metrics[side + "_logit"].count += score.logit.count;
}

void ReportSequences(const std::vector<SequenceScore>& scored, double beta, LossResult& result) {
  std::vector<float> log_probs;
  std::vector<float> rewards;
  for (const SequenceScore& score : scored) {
    log_probs.push_back(static_cast<float>(score.log_prob));
    rewards.push_back(static_cast<float>(score.Reward(beta)));
  }
  result.per_sequence = {{"log_prob", log_probs}, {"reward", rewards}};
}

}  // namespace lossd::kernels
