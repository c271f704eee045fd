// What a loss reports of its rows, said as data and not as code, so that the device can form the
// loss, its metrics and its series without the host.

#ifndef LOSSD_KERNELS_LOSSES_REPORT_H_
#define LOSSD_KERNELS_LOSSES_REPORT_H_

#include <cmath>
#include <cstdint>

#include "lossd/kernels/losses/lanes.h"
#include "lossd/kernels/losses/row.h"
#include "lossd/kernels/losses/spans.h"

namespace lossd::kernels {

// A number that each work row has.
enum class Quantity : uint8_t {
  kValue,  // These four are RowStats' own.
  kLogProb,
  kEntropy,
  kMeanLogit,
  kNll,
  kPrediction,
  kCorrect,
  kTeacherPrediction,
  kAgreement,
  kInSpan,
  kBeginsSpan,
  kZLoss,  // These three are RowFormula's.
  kLoss,
  kTerm,
};

constexpr bool IsTokenId(Quantity quantity) {
  return quantity == Quantity::kPrediction || quantity == Quantity::kTeacherPrediction;
}

// With s the label's probability under token_scaling, and otherwise 1:
//   z_loss = s of_square log_sum_exp^2
//   loss   = s of_value value + of_log_prob log_prob + z_loss
// A row's term in the sum is its loss, with the value's part times in_term.
struct RowFormula {
  double of_value = 1;
  double of_log_prob = 0;
  double of_square = 0;
  double in_term = 1;
  bool token_scaling = false;
};

// A metric: the mean of a quantity over the live rows or, if `weighted`, its sum with the row
// weights over the loss's denominator.
struct Tally {
  Quantity quantity = Quantity::kValue;
  bool weighted = false;
};

// The work rows' quantities. Arrays are by work row, on the host or the device, and null for none.
struct ScoredRows {
  RowFormula formula;
  const RowStats* stats = nullptr;
  const int32_t* labels = nullptr;
  const int32_t* teacher_best = nullptr;  // In place of the teacher's argmax.
  const float* row_weights = nullptr;
  const float* entropy_weights = nullptr;
  const SpanRow* spans = nullptr;

  LOSSD_INLINE double Of(Quantity quantity, int64_t i) const {
    const RowStats& row = stats[i];
    const float teachers =
        teacher_best != nullptr ? static_cast<float>(teacher_best[i]) : row.teacher_prediction;
    switch (quantity) {
      case Quantity::kValue:
        return row.value;
      case Quantity::kLogProb:
        return row.log_prob;
      case Quantity::kEntropy:
        return row.entropy;
      case Quantity::kMeanLogit:
        return row.mean_logit;
      case Quantity::kNll:
        return -row.log_prob;
      case Quantity::kPrediction:
        return row.prediction;
      case Quantity::kCorrect:
        return row.prediction == static_cast<float>(labels[i]);
      case Quantity::kTeacherPrediction:
        return teachers;
      case Quantity::kAgreement:
        return row.prediction == teachers;
      case Quantity::kInSpan:
        return spans[i].position >= 0;
      case Quantity::kBeginsSpan:
        return spans[i].position == 0;
      case Quantity::kZLoss:
        return ZLoss(row);
      case Quantity::kLoss:
        return Loss(row, 1);
      case Quantity::kTerm:
        return Loss(row, formula.in_term);
    }
    return 0;
  }

  // What the row adds to a metric's sum. That of {kTerm, true} is the loss times its denominator.
  LOSSD_INLINE double Addend(const Tally& tally, int64_t i) const {
    const double weight = tally.weighted && row_weights != nullptr ? row_weights[i] : 1;
    const double addend = weight * Of(tally.quantity, i);
    if (tally.quantity != Quantity::kTerm || entropy_weights == nullptr) return addend;
    return addend + double{entropy_weights[i]} * stats[i].entropy;
  }

 private:
  LOSSD_INLINE double Scaling(const RowStats& row) const {
    return formula.token_scaling ? exp(double{row.log_prob}) : 1;
  }

  LOSSD_INLINE double ZLoss(const RowStats& row) const {
    return Scaling(row) * formula.of_square * row.log_sum_exp * row.log_sum_exp;
  }

  LOSSD_INLINE double Loss(const RowStats& row, double factor) const {
    return factor * Scaling(row) * formula.of_value * row.value +
           formula.of_log_prob * row.log_prob + ZLoss(row);
  }
};

// Writes the report (engine/report.h) of a loss that is a sum over rows. Pointers are on the
// device.
struct ReportArgs {
  static constexpr int kMaxEntries = 8;

  ScoredRows rows;
  int64_t work_rows = 0;
  int64_t input_rows = 0;
  const int32_t* starts = nullptr;  // [input_rows + 1]: each input row's first work row.
  double denominator = 1;
  int tally_count = 0;
  int series_count = 0;
  Tally tallies[kMaxEntries] = {};  // The first is the loss's.
  Quantity series[kMaxEntries] = {};
  float* out = nullptr;

  // Given the sum of its addends.
  LOSSD_INLINE void WriteTally(int index, double sum) const {
    const bool is_loss = index == 0;
    const bool by_rows = is_loss || !tallies[index].weighted;
    out[2 * index] = static_cast<float>(is_loss ? sum / denominator : sum);
    out[2 * index + 1] = static_cast<float>(by_rows ? static_cast<double>(work_rows) : denominator);
  }

  LOSSD_INLINE void WriteRow(int64_t row) const {
    const bool live = starts[row + 1] > starts[row];
    for (int i = 0; i < series_count; ++i) {
      const double none = IsTokenId(series[i]) ? -1 : 0;
      out[2 * tally_count + i * input_rows + row] =
          static_cast<float>(live ? rows.Of(series[i], starts[row]) : none);
    }
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_REPORT_H_
