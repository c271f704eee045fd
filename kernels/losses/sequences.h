// What the losses on sequences share: the sequences' rows, their scores, and the reference.

#ifndef LOSSD_KERNELS_LOSSES_SEQUENCES_H_
#define LOSSD_KERNELS_LOSSES_SEQUENCES_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/kernels/losses/batch_reader.h"
#include "lossd/kernels/losses/plan.h"

namespace lossd::kernels {

// The log-probabilities of a reference model: from a head, precomputed, or absent.
class Reference {
 public:
  // Takes whichever kind the batch has, and makes `plan` score a head. Sums over sequences are
  // allowed if `sequences` is given.
  static absl::StatusOr<Reference> Take(BatchReader& batch, LogProbRow function,
                                        std::optional<int64_t> sequences, Plan& plan);

  bool has_rows() const { return from_head_ || per_row_; }

  // 0 unless has_rows().
  double OfRow(const Scores& scores, int64_t work_row) const;

  // 0 unless sums were given.
  double OfSequence(int64_t sequence) const {
    return per_sequence_ ? (*per_sequence_)[sequence] : 0;
  }

 private:
  bool from_head_ = false;
  OptionalSpan<float> per_row_;
  OptionalSpan<float> per_sequence_;
};

// For each sequence, its work rows.
using Sequences = std::vector<std::vector<int32_t>>;

// Groups the work rows that carry their input row's own label.
Sequences GroupRows(const WorkRows& rows, std::span<const int64_t> labels,
                    std::span<const int64_t> offsets);

struct SequenceScore {
  double log_prob = 0;  // The sum over live rows or, when averaging, the mean.
  double reference = 0;
  double length = 1;  // Live rows, but at least 1.
  double slope = 1;   // d log_prob / d a row's log-probability
  Metric logit;       // The mean logit of its rows.

  double Reward(double beta) const { return beta * (log_prob - reference); }
};

std::vector<SequenceScore> ScoreSequences(const Scores& scores, const Sequences& sequences,
                                          const Reference& reference, bool average);

// Adds a sequence to the metrics SIDE_log_prob, SIDE_reward and SIDE_logit.
void CountSequence(const std::string& side, const SequenceScore& score, double beta,
                   LossResult& result);

// Sets the series log_prob and reward.
void ReportSequences(const std::vector<SequenceScore>& scored, double beta, LossResult& result);

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_SEQUENCES_H_
