// What every loss does before its rows and after them, by one team.

#ifndef LOSSD_KERNELS_OPERATORS_FORMULAS_TOTALS_H_
#define LOSSD_KERNELS_OPERATORS_FORMULAS_TOTALS_H_

#include <array>
#include <cstdint>

#include "lossd/kernels/operators/formulas/cell.h"
#include "lossd/kernels/operators/launch.h"

namespace lossd::operators {

LOSSD_INLINE bool IsLive(const LossRows& args, int64_t row) {
  return args.labels == nullptr || args.labels[row] != args.ignore_index;
}

LOSSD_INLINE bool IsClass(const LossRows& args, int64_t label) {
  return label >= 0 && label < args.vocab;
}

template <typename Team>
LOSSD_INLINE void CountRows(const LossRows& args, Team& team) {
  const double live = team.Total(args.rows, [&](int64_t row) { return IsLive(args, row); });
  LossTotals totals = {.live_rows = static_cast<int64_t>(live), .label_weight = live};
  if (args.needs_class_weight_sum) totals.class_weight_sum = args.vocab;
  if (const float* weights = args.class_weights) {
    totals.label_weight = team.Total(args.rows, [&](int64_t row) {
      return IsLive(args, row) && IsClass(args, args.labels[row]) ? weights[args.labels[row]] : 0;
    });
    if (args.needs_class_weight_sum) {
      totals.class_weight_sum = team.Total(args.vocab, [&](int64_t i) { return weights[i]; });
    }
  }
  if (team.leads()) *args.totals = totals;
}

// What the reduction multiplies each row's z-loss by, and the rest of its loss.
struct RowFactors {
  double of_z_loss = 1;
  double of_rest = 1;

  LOSSD_INLINE explicit RowFactors(const LossRows& args) {
    if (!args.is_mean) return;
    const double rows = args.denominator < 0 ? args.totals->live_rows : args.denominator;
    const double weight = args.label_weight < 0 ? args.totals->label_weight : args.label_weight;
    of_z_loss = rows == 0 ? 0 : 1 / (rows * args.terms_per_row);
    of_rest = args.class_weights == nullptr ? of_z_loss : weight == 0 ? 0 : 1 / weight;
  }
};

// The upstream gradient of a row, or of its first element.
LOSSD_INLINE const float* UpstreamOf(const LossRows& args, int64_t row) {
  return args.upstream == nullptr ? nullptr : args.upstream + row * args.upstream_stride;
}

// For a row that is not scored.
template <typename Team>
LOSSD_INLINE void Fill(View row, int count, float value, Team& team) {
  if (row.data == nullptr) return;
  team.template Sweep<Pass::kOnly>(
      Views<0>{}, Views<1>{row}, count, NoSum{},
      [&](NoSum&, const auto& cell) { return std::array{LanesOf<decltype(cell)>(value)}; });
}

template <typename Team>
LOSSD_INLINE void SumRows(const LossRows& args, bool has_predictions, Team& team) {
  const RowLoss* rows = args.per_row;
  const double loss = team.Total(args.rows, [&](int64_t i) { return rows[i].loss; });
  double z_loss = 0;
  double correct = 0;
  if (has_predictions) {
    z_loss = team.Total(args.rows, [&](int64_t i) { return rows[i].z_loss; });
    correct = team.Total(args.rows, [&](int64_t i) {
      return rows[i].prediction >= 0 && rows[i].prediction == args.labels[i];
    });
  }
  if (!team.leads()) return;
  const RowFactors factors(args);
  args.totals->z_loss = factors.of_z_loss * z_loss;
  args.totals->loss = factors.of_rest * (loss - z_loss) + args.totals->z_loss;
  args.totals->correct_rows = static_cast<int64_t>(correct);
}

}  // namespace lossd::operators

#endif  // LOSSD_KERNELS_OPERATORS_FORMULAS_TOTALS_H_
