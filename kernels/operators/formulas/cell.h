// What formulas are written with. As in losses/lanes.h, F is `float` on the GPU and a SIMD batch
// on the CPU. Those that span a row take a Team, which is a block on the GPU and a thread on the
// CPU:
//
//   team.Sweep<kPass>(in, out, count, accumulator, fn)
//       For each of `count` columns, calls fn(accumulator, cell) and stores the array it returns in
//       those of `out` that are not null. Returns the accumulator, merged over the team.
//   team.Total(count, fn)    The sum of fn(i), a double, over i < count. Right in the leader only.
//   team.leads()             True in one member.
//   team.Get(view, i), team.Set(view, i, value)

#ifndef LOSSD_KERNELS_OPERATORS_FORMULAS_CELL_H_
#define LOSSD_KERNELS_OPERATORS_FORMULAS_CELL_H_

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "lossd/kernels/losses/lanes.h"

namespace lossd::operators {

using kernels::Abs;
using kernels::Exp;
using kernels::Expm1;
using kernels::Max;
using kernels::Select;

#ifdef __CUDACC__

LOSSD_INLINE float Log(float x) { return __logf(x); }

LOSSD_INLINE float Reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Off by at most 2e-7, and near 0 by 3e-6 of the result, in two thirds of tanhf's instructions.
LOSSD_INLINE float Tanh(float x) {
  const float square = x * x;
  const float series = x * (1 + square * (-1.f / 3 + square * (2.f / 15)));
  return Select(Abs(x) < 0.125f, series, 1 - 2 * Reciprocal(1 + Exp(x, 2)));
}

#else

using kernels::Tanh;

template <typename F>
F Log(F x) {
  using std::log;
  return log(x);
}

template <typename F>
F Reciprocal(F x) {
  return 1.f / x;
}

#endif

// A kFirst sweep may keep its one input at hand for a kSecond sweep of the same.
enum class Pass : uint8_t { kOnly, kFirst, kSecond };

// One column of a sweep's inputs on the GPU; consecutive columns on the CPU.
template <typename F, size_t kIn>
struct Cell {
  using Lanes = F;

  int first;
  F index;
  std::array<F, kIn> in;

  // These columns' entries of an array, or 1 if there is none.
  LOSSD_INLINE F LoadOrOne(const float* values) const {
    if (values == nullptr) return F(1.f);
    if constexpr (std::is_same_v<F, float>) {
      return values[first];
    } else {
      return F::load_unaligned(values + first);
    }
  }
};

template <typename CellReference>
using LanesOf = typename std::remove_cvref_t<CellReference>::Lanes;

// The accumulator of a sweep that sums nothing.
struct NoSum {};

}  // namespace lossd::operators

#endif  // LOSSD_KERNELS_OPERATORS_FORMULAS_CELL_H_
