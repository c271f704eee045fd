// JSD, KL and TVD. Each is a sum over columns of formula(student, teacher) -> Term, whose slope is
// the derivative by the student's entry. The inputs need not sum to 1.

#ifndef LOSSD_KERNELS_OPERATORS_FORMULAS_DIVERGENCE_H_
#define LOSSD_KERNELS_OPERATORS_FORMULAS_DIVERGENCE_H_

#include <array>
#include <cstdint>
#include <variant>

#include "lossd/kernels/losses/jsd.h"
#include "lossd/kernels/losses/reductions.h"
#include "lossd/kernels/operators/formulas/cell.h"
#include "lossd/kernels/operators/formulas/totals.h"
#include "lossd/kernels/operators/launch.h"

namespace lossd::operators {

using kernels::Term;

// A stand-in for log 0, whose product with 0 is 0. NaN stays NaN.
template <typename F>
LOSSD_INLINE F Finite(F log) {
  return Select(log < -1e30f, F(-1e30f), log);
}

// p (log p - log q), which at p = 0 is 0.
template <typename F>
LOSSD_INLINE F RelativeEntropy(F p, F log_p, F log_q) {
  return p * Select(p == 0.f, Abs(Finite(log_q)), log_p - log_q);
}

template <bool kTeacherIsLight>
struct JsdOfLogs {
  kernels::JsdTerm<kTeacherIsLight> term;

  template <typename F>
  LOSSD_INLINE Term<F> operator()(F log_q, F log_p) const {
    return term(kernels::Probabilities<F>{Exp(log_q), Exp(log_p), Finite(log_q), Finite(log_p)});
  }
};

struct KlOfLogs {
  template <typename F>
  LOSSD_INLINE Term<F> operator()(F log_q, F log_p) const {
    const F p = Exp(log_p);
    return {RelativeEntropy(p, log_p, log_q), -p};
  }
};

struct ReverseKlOfLogs {
  template <typename F>
  LOSSD_INLINE Term<F> operator()(F log_q, F log_p) const {
    const F q = Exp(log_q);
    const F value = RelativeEntropy(q, log_q, log_p);
    return {value, value + q};
  }
};

struct KlOfProbabilities {
  float eps;

  template <typename F>
  LOSSD_INLINE Term<F> operator()(F log_q, F p) const {
    return {RelativeEntropy(p, Log(Max(p, F(eps))), log_q), -p};
  }
};

struct TvdOfProbabilities {
  template <typename F>
  LOSSD_INLINE Term<F> operator()(F q, F p) const {
    const F gap = q - p;  // It is its own slope at a tie, and when NaN.
    return {0.5f * Abs(gap), Select(gap > 0.f, F(0.5f), Select(gap < 0.f, F(-0.5f), gap))};
  }
};

template <typename Formula>
struct DivergenceRow {
  static constexpr bool kHasPredictions = false;

  Formula formula;

  template <typename Team>
  LOSSD_INLINE RowLoss operator()(const DivergenceLaunch& args, int64_t row, Team& team) const {
    const View grad = args.grad.At(row);
    const View elements = args.elements.At(row);
    if (!IsLive(args, row)) {
      Fill(grad, args.vocab, 0, team);
      Fill(elements, args.vocab, 0, team);
      return {};
    }
    const float* upstream = UpstreamOf(args, row);
    const float* per_element = args.upstream_per_element ? upstream : nullptr;
    const float scale = RowFactors(args).of_rest * (upstream != per_element ? *upstream : 1);
    const auto sweep = [&](auto out, auto outputs_of) -> RowLoss {
      const auto sums = team.template Sweep<Pass::kOnly>(
          Views<2>{args.student.At(row), args.teacher.At(row)}, out, args.vocab,
          kernels::Sums<float, 1>{}, [&](auto& sum, const auto& cell) {
            const auto term = formula(cell.in[0], cell.in[1]);
            sum.values[0] += term.value;
            return outputs_of(term, cell);
          });
      return {.loss = sums.values[0]};
    };
    // The usual case has a loop of its own, which spares it five instructions for each element.
    if (per_element == nullptr && elements.data == nullptr) {
      return sweep(Views<1>{grad},
                   [&](const auto& term, const auto&) { return std::array{term.slope * scale}; });
    }
    return sweep(Views<2>{grad, elements}, [&](const auto& term, const auto& cell) {
      return std::array{term.slope * scale * cell.LoadOrOne(per_element), term.value};
    });
  }
};

// For DivergenceOfLogitsRow, so its slope is by log q.
struct TvdOfLogs {
  template <typename F>
  LOSSD_INLINE Term<F> operator()(F log_q, F log_p) const {
    const F q = Exp(log_q);
    const Term<F> term = TvdOfProbabilities{}(q, Exp(log_p));
    return {term.value, q * term.slope};
  }
};

// The student is logits, and with kTeacherToo so is the teacher; the formula gets their
// log-softmax. With its slopes h, the gradient by the logits is h - q sum(h).
template <typename Formula, bool kTeacherToo>
struct DivergenceOfLogitsRow {
  static constexpr bool kHasPredictions = false;

  Formula formula;

  template <typename Team>
  LOSSD_INLINE RowLoss operator()(const DivergenceLaunch& args, int64_t row, Team& team) const {
    const View grad = args.grad.At(row);
    if (!IsLive(args, row)) {
      Fill(grad, args.vocab, 0, team);
      return {};
    }
    const Views<2> in = {args.student.At(row), args.teacher.At(row)};
    const auto exps = team.template Sweep<Pass::kOnly>(
        in, Views<0>{}, args.vocab, kernels::ExpSumPair<float>{{1}, {1}},
        [&](auto& sums, const auto& cell) {
          sums.student.Add(cell.in[0], cell.index);
          if constexpr (kTeacherToo) sums.teacher.Add(cell.in[1], cell.index);
          return std::array<LanesOf<decltype(cell)>, 0>{};
        });
    const kernels::Softmax student(exps.student), teacher(exps.teacher);
    const auto term_of = [&](const auto& cell) {
      return formula(student.LogProb(cell.in[0]),
                     kTeacherToo ? teacher.LogProb(cell.in[1]) : cell.in[1]);
    };
    const auto totals = team.template Sweep<Pass::kOnly>(
        in, Views<0>{}, args.vocab, kernels::Sums<float, 2>{}, [&](auto& sums, const auto& cell) {
          const auto term = term_of(cell);
          sums.Merge({{term.value, term.slope}});
          return std::array<LanesOf<decltype(cell)>, 0>{};
        });
    if (grad.data == nullptr) return {.loss = totals.values[0]};

    const float* upstream = UpstreamOf(args, row);
    const float scale = RowFactors(args).of_rest * (upstream != nullptr ? *upstream : 1);
    const auto others = team.template Sweep<Pass::kOnly>(
        in, Views<1>{grad}, args.vocab, kernels::Sums<float, 1>{},
        [&](auto& sum, const auto& cell) {
          using F = LanesOf<decltype(cell)>;
          const F q = Exp(student.LogProb(cell.in[0]));
          const F gradient = scale * (term_of(cell).slope - q * totals.values[1]);
          sum.values[0] += Select(cell.index == student.argmax, F(0.f), gradient);
          return std::array{gradient};
        });
    // The gradient adds up to 0. At a token with nearly all the mass, its own formula cancels.
    if (team.leads() && exps.student.rest < 0.25f) {
      team.Set(grad, static_cast<int64_t>(student.argmax), -others.values[0]);
    }
    return {.loss = totals.values[0]};
  }
};

// Calls fn with the measure's row function.
template <typename Fn>
auto WithRowOf(const Measure& measure, Fn fn) {
  const auto with = [&](auto formula) { return fn(DivergenceRow<decltype(formula)>{formula}); };
  if (const auto* kl = std::get_if<Kl>(&measure)) {
    const KlOfProbabilities formula = {static_cast<float>(kl->eps)};
    if (kl->logits) return fn(DivergenceOfLogitsRow<KlOfProbabilities, false>{formula});
    return kl->log_target ? with(KlOfLogs{}) : with(formula);
  }
  if (const auto* tvd = std::get_if<Tvd>(&measure)) {
    return tvd->logits ? fn(DivergenceOfLogitsRow<TvdOfLogs, true>{}) : with(TvdOfProbabilities{});
  }
  const double beta = std::get<Jsd>(measure).beta;
  if (beta == 0) return with(KlOfLogs{});
  if (beta == 1) return with(ReverseKlOfLogs{});
  if (beta <= 0.5) return with(JsdOfLogs<true>{{static_cast<float>(beta)}});
  return with(JsdOfLogs<false>{{static_cast<float>(1 - beta)}});
}

}  // namespace lossd::operators

#endif  // LOSSD_KERNELS_OPERATORS_FORMULAS_DIVERGENCE_H_
