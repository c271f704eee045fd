// A teacher that gives only its most likely tokens.
//
// All the other tokens count as one class, for teacher and student alike. A divergence over those
// k + 1 classes has the value, and the gradient, of the one over the whole vocabulary in which the
// teacher spreads its tail in proportion to the student's. So the engine makes up that row of
// teacher logits, and the row functions need not know.

#ifndef LOSSD_KERNELS_LOSSES_TOP_TOKENS_H_
#define LOSSD_KERNELS_LOSSES_TOP_TOKENS_H_

#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/kernels/losses/row.h"

namespace lossd::kernels {

class BatchReader;

// By work row.
struct TopTokens {
  int k = 0;
  float temperature = 1;
  std::vector<int32_t> ids;     // [rows, k]; -1 for none.
  std::vector<float> logits;    // [rows, k]: log-probabilities times the temperature.
  std::vector<float> log_tail;  // [rows]: the logarithm of the probability that is left.
  std::vector<int32_t> best;    // [rows]: the most likely id.
};

// Takes teacher_top_ids and teacher_top_log_probs, if given, for the input rows `source`.
absl::StatusOr<std::optional<TopTokens>> TakeTopTokens(BatchReader& batch,
                                                       std::span<const int32_t> source,
                                                       double temperature);

// Fills score.teacher from the top tokens and score.student. Pointers are on the device.
struct SpreadTailArgs {
  ScoreArgs score;
  int k = 0;
  float temperature = 1;
  const int32_t* ids = nullptr;
  const float* logits = nullptr;
  const float* log_tail = nullptr;

  // What to add to a student's logit u - max in the tail, given the tail's sum of
  // exp((u - max) / temperature).
  LOSSD_INLINE float TailShift(int64_t row, float sum) const {
    return temperature * (log_tail[row] - logf(sum));
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_TOP_TOKENS_H_
