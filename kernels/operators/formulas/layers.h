// The layer operators, for one element.

#ifndef LOSSD_KERNELS_OPERATORS_FORMULAS_LAYERS_H_
#define LOSSD_KERNELS_OPERATORS_FORMULAS_LAYERS_H_

#include <array>

#include "lossd/kernels/operators/formulas/cell.h"
#include "lossd/kernels/operators/launch.h"

namespace lossd::operators {

// Both gates are act(a) = a sigmoid(g): SiLU with g = a, and GELU with g = 2 sqrt(2 / pi) (a +
// 0.044715 a^3), since (1 + tanh u) / 2 = sigmoid(2 u). This form does not cancel at negative a.
template <Gate kGate>
struct GluFormula {
  static constexpr float kLinear = 1.5957691216f;
  static constexpr float kCubic = kLinear * 0.044715f;

  template <typename F>
  struct Activation {
    F value, slope;
  };

  template <typename F>
  LOSSD_INLINE static Activation<F> Activate(F a) {
    const F g = kGate == Gate::kSilu ? a : a * (kLinear + kCubic * (a * a));
    const F a_dg = kGate == Gate::kSilu ? a : a * (kLinear + 3 * kCubic * (a * a));
    const F odds = Exp(-Abs(g));
    const F upper = Reciprocal(1.f + odds);  // sigmoid(|g|)
    const F lower = odds * upper;            // sigmoid(-|g|)
    const F sigmoid = Select(g > 0.f, upper, lower);
    // The cube can overflow, but only where `lower` is long since 0.
    return {a * sigmoid, sigmoid + Select(lower == 0.f, lower, lower * upper * a_dg)};
  }

  // (a, b) to y.
  template <typename F>
  LOSSD_INLINE std::array<F, 1> operator()(const std::array<F, 2>& in) const {
    return {Activate(in[0]).value * in[1]};
  }

  // (a, b, grad_y) to (grad_a, grad_b).
  template <typename F>
  LOSSD_INLINE std::array<F, 2> operator()(const std::array<F, 3>& in) const {
    const Activation<F> act = Activate(in[0]);
    return {in[2] * act.slope * in[1], in[2] * act.value};
  }
};

template <typename F>
LOSSD_INLINE F Dyt(F x, float alpha, F gamma, F beta) {
  return gamma * Tanh(alpha * x) + beta;
}

// The gradient by x, and one element's terms of the others. That of beta is grad_y itself.
template <typename F>
struct DytGradients {
  F x, alpha, gamma;

  LOSSD_INLINE static DytGradients At(F x, float alpha, F gamma, F grad_y) {
    const F tanh = Tanh(alpha * x);
    const F inner = grad_y * gamma * (1.f - tanh * tanh);
    return {inner * alpha, inner * x, grad_y * tanh};
  }
};

template <typename F>
LOSSD_INLINE std::array<F, 2> Rotate(F x1, F x2, F cos, F sin) {
  return {x1 * cos - x2 * sin, x2 * cos + x1 * sin};
}

}  // namespace lossd::operators

#endif  // LOSSD_KERNELS_OPERATORS_FORMULAS_LAYERS_H_
