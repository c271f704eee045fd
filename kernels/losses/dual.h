// Numbers that carry their derivatives by two variables, so that a loss on sequences is written as
// its formula alone.

#ifndef LOSSD_KERNELS_LOSSES_DUAL_H_
#define LOSSD_KERNELS_LOSSES_DUAL_H_

#include <algorithm>
#include <cmath>

namespace lossd::kernels {

struct Dual {
  double value = 0;
  double by_first = 0;
  double by_second = 0;

  Dual() = default;
  Dual(double constant) : value(constant) {}  // NOLINT(google-explicit-constructor)
  Dual(double value, double by_first, double by_second)
      : value(value), by_first(by_first), by_second(by_second) {}

  static Dual First(double value) { return {value, 1, 0}; }
  static Dual Second(double value) { return {value, 0, 1}; }

  // f of this number, given f and f' at its value.
  Dual Chain(double f, double slope) const { return {f, slope * by_first, slope * by_second}; }
};

inline Dual operator+(Dual a, Dual b) {
  return {a.value + b.value, a.by_first + b.by_first, a.by_second + b.by_second};
}
inline Dual operator-(Dual a) { return a.Chain(-a.value, -1); }
inline Dual operator-(Dual a, Dual b) { return a + -b; }
inline Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.by_first * b.value + a.value * b.by_first,
          a.by_second * b.value + a.value * b.by_second};
}
inline Dual operator/(Dual a, double b) { return a.Chain(a.value / b, 1 / b); }

inline Dual Square(Dual x) { return x * x; }
inline Dual Exp(Dual x) { return x.Chain(std::exp(x.value), std::exp(x.value)); }

inline Dual Sigmoid(Dual x) {
  const double value = 1 / (1 + std::exp(-x.value));
  return x.Chain(value, value / (1 + std::exp(x.value)));
}

// log(1 + exp(x)) = -log Sigmoid(-x)
inline Dual Softplus(Dual x) {
  return x.Chain(std::max(x.value, 0.0) + std::log1p(std::exp(-std::abs(x.value))),
                 Sigmoid(x).value);
}

// These give `x` on a tie, and if it is NaN.
inline Dual AtMost(Dual x, Dual bound) { return x.value > bound.value ? bound : x; }
inline Dual AtLeast(Dual x, Dual bound) { return x.value < bound.value ? bound : x; }

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_DUAL_H_
