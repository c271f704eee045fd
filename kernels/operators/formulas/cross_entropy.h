// With class weights w, smoothing e, capped logits u and L = log sum exp u, a row's loss is
//   -(1 - e) w_y log q_y - (e / vocab) sum_j w_j log q_j + z_loss L^2

#ifndef LOSSD_KERNELS_OPERATORS_FORMULAS_CROSS_ENTROPY_H_
#define LOSSD_KERNELS_OPERATORS_FORMULAS_CROSS_ENTROPY_H_

#include <array>
#include <cmath>
#include <cstdint>

#include "lossd/kernels/losses/reductions.h"
#include "lossd/kernels/operators/formulas/cell.h"
#include "lossd/kernels/operators/formulas/totals.h"
#include "lossd/kernels/operators/launch.h"

namespace lossd::operators {

template <bool kCapped, bool kSmoothed>
struct CrossEntropyRow {
  static constexpr bool kHasPredictions = true;

  float softcap;
  float inverse_softcap;

  template <typename F>
  LOSSD_INLINE F Cap(F z) const {
    if constexpr (kCapped) return softcap * Tanh(z * inverse_softcap);
    return z;
  }

  // A gradient by u = Cap(z), as one by z.
  template <typename F>
  LOSSD_INLINE F Uncap(F gradient, F u) const {
    const F tanh = u * inverse_softcap;
    if constexpr (kCapped) return gradient * (1.f - tanh * tanh);
    return gradient;
  }

  template <typename Team>
  LOSSD_INLINE RowLoss operator()(const CrossEntropyLaunch& args, int64_t row, Team& team) const {
    const View logits = args.student.At(row);
    const View grad = args.grad.At(row);
    const int64_t label = args.labels[row];
    if (!IsLive(args, row) || !IsClass(args, label)) {
      const float value = IsLive(args, row) ? NAN : 0;
      Fill(grad, args.vocab, value, team);
      return {.loss = value};
    }

    const float label_logit = team.Get(logits, label);
    const kernels::Softmax softmax(team.template Sweep<Pass::kFirst>(
        Views<1>{logits}, Views<0>{}, args.vocab, kernels::ExpSum<float>{1},
        [&](auto& sum, const auto& cell) {
          sum.Add(Cap(cell.in[0]), cell.index);
          return std::array<LanesOf<decltype(cell)>, 0>{};
        }));
    const float label_u = Cap(label_logit);
    const float log_prob =
        softmax.LabelLogProb({.label = static_cast<int>(label), .label_logit = label_u});
    const float log_sum_exp = softmax.LogSumExp();
    const float label_weight = args.class_weights != nullptr ? args.class_weights[label] : 1;
    const float on_label = (1 - args.smoothing) * label_weight;
    const float spread = args.smoothing / static_cast<float>(args.vocab);
    RowLoss result = {.z_loss = args.z_loss * log_sum_exp * log_sum_exp,
                      .prediction = static_cast<int32_t>(softmax.argmax)};
    result.loss = result.z_loss - (on_label != 0 ? on_label * log_prob : 0);
    if (!kSmoothed && grad.data == nullptr) return result;

    const RowFactors factors(args);
    const float upstream = args.upstream != nullptr ? *UpstreamOf(args, row) : 1;
    const float of_miss = upstream * factors.of_rest * on_label;
    const float of_weight = upstream * factors.of_rest * spread;
    const float of_q = of_weight * args.totals->class_weight_sum +
                       upstream * factors.of_z_loss * 2 * args.z_loss * log_sum_exp;
    const auto sum = team.template Sweep<Pass::kSecond>(
        Views<1>{logits}, Views<1>{grad}, args.vocab, kernels::Sums<float, 1>{},
        [&](auto& sums, const auto& cell) {
          using F = LanesOf<decltype(cell)>;
          const F u = Cap(cell.in[0]);
          const F log_q = softmax.LogProb(u);
          F gradient = (of_miss + of_q) * Exp(log_q);
          if constexpr (kSmoothed) {
            const F weight = cell.LoadOrOne(args.class_weights);
            sums.values[0] += Select(weight == 0.f, weight, weight * log_q);
            gradient -= of_weight * weight;
          }
          return std::array{Uncap(gradient, u)};
        });
    result.loss -= spread * sum.values[0];

    // The label's entry is written again, with q - 1 as expm1(log q) so that it does not cancel.
    if (team.leads() && grad.data != nullptr) {
      const float gradient =
          of_miss * Expm1(log_prob) + of_q * Exp(log_prob) - of_weight * label_weight;
      team.Set(grad, label, Uncap(gradient, label_u));
    }
    return result;
  }
};

// Calls fn with the CrossEntropyRow for these options.
template <typename Fn>
auto WithRowOf(const CrossEntropyLaunch& args, Fn fn) {
  const float cap = args.softcap;
  if (cap == 0) {
    return args.smoothing == 0 ? fn(CrossEntropyRow<false, false>{})
                               : fn(CrossEntropyRow<false, true>{});
  }
  return args.smoothing == 0 ? fn(CrossEntropyRow<true, false>{cap, 1 / cap})
                             : fn(CrossEntropyRow<true, true>{cap, 1 / cap});
}

}  // namespace lossd::operators

#endif  // LOSSD_KERNELS_OPERATORS_FORMULAS_CROSS_ENTROPY_H_
