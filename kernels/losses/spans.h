// Rows against a teacher with another tokenizer. A span is a stretch of text between two
// boundaries that both tokenisations have. Its first row takes the divergence, and its rows
// together may also match the probability that the teacher gives the whole span.
//
// That second term joins rows, so the engine keeps such a span within one slice. It finds the
// labels' log-probabilities, and from them each row's SpanTerm, before it scores the slice.

#ifndef LOSSD_KERNELS_LOSSES_SPANS_H_
#define LOSSD_KERNELS_LOSSES_SPANS_H_

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/kernels/losses/classes.h"
#include "lossd/kernels/losses/distillation_row.h"
#include "lossd/kernels/losses/reductions.h"
#include "lossd/kernels/losses/row.h"

namespace lossd::kernels {

class BatchReader;

inline constexpr int kMaxSpanRows = 64;

// A work row's place in its span.
struct SpanRow {
  int32_t position = 0;  // -1 if it is in none.
  // These are the span's, and all 0 unless its probability is matched.
  int32_t rows = 0;
  float weight = 0;
  float teacher_log_prob = 0;
};

// Takes span_positions, span_weights and span_log_probs, for the input rows `source`.
absl::StatusOr<std::vector<SpanRow>> TakeSpans(BatchReader& batch, std::span<const int32_t> source,
                                               bool labelled);

// The row functions that are a sum over outcomes, and so can be taken over a span's two.
template <typename Function>
concept MatchesSpans = requires(Function function) { function.measure.formula; };

// A slice whose teacher's classes have been gathered, in whole spans. Pointers are on the device.
struct AcrossArgs {
  static constexpr int64_t kRowBytes = sizeof(SpanTerm) + 2 * sizeof(KnownSoftmax);

  ScoreArgs score;
  SpreadClassesArgs classes;
  const SpanRow* spans = nullptr;
  SpanTerm* terms = nullptr;          // Those of `score`, to be filled in.
  KnownSoftmax* softmaxes = nullptr;  // Room for both sides' of each row.

  // First, for each row whose span is matched: one of `lanes` threads' part of its sum, and what
  // becomes of the whole.
  LOSSD_INLINE ExpSum<float> Untempered(int64_t row, int lane, int lanes) const {
    const auto logit = [&](int col) { return score.StudentLogit(row, col); };
    return ExpSumOver(lane, score.vocab, lanes, 1, logit);
  }
  LOSSD_INLINE void KeepLogProb(int64_t row, const ExpSum<float>& sum) const {
    const int label = score.labels[row];
    score.stats[row].log_prob =
        Softmax(sum).LabelLogProb({.label = label, .label_logit = score.StudentLogit(row, label)});
  }

  // Then, for every row.
  template <typename Formula>
  LOSSD_INLINE void FindTerm(const Formula& formula, int64_t row) const {
    const SpanRow span = spans[row];
    SpanTerm term = {.of_divergence = span.position == 0 ? 1.f : 0.f};
    if (span.rows > 0) {
      float log_q = 0;
      for (int at = 0; at < span.rows; ++at)
        log_q += score.stats[row - span.position + at].log_prob;
      // Any other text keeps a probability whose inverse is finite. A NaN stays.
      const auto other = [](float log_prob) {
        return log_prob > -1e-20f ? 1e-20f : -Expm1(log_prob);
      };
      const float log_p = span.teacher_log_prob;
      const float q = Exp(log_q), p = Exp(log_p), other_q = other(log_q), other_p = other(log_p);
      const Term<float> hit = formula(Probabilities<float>{q, p, log_q, log_p});
      const Term<float> miss =
          formula(Probabilities<float>{other_q, other_p, q < 0.5f ? Log1p(-q) : logf(other_q),
                                       p < 0.5f ? Log1p(-p) : logf(other_p)});
      term.value = term.of_divergence * span.weight * (hit.value + miss.value);
      term.slope = span.weight * (hit.slope - miss.slope * (q / other_q));
    }
    terms[row] = term;
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_SPANS_H_
