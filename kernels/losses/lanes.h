// Arithmetic for row functions. They are written once, over a type F that is `float` on the GPU
// and a SIMD batch of floats on the CPU, whose own functions are found by argument-dependent
// lookup.

#ifndef LOSSD_KERNELS_LOSSES_LANES_H_
#define LOSSD_KERNELS_LOSSES_LANES_H_

#include <cmath>
#include <type_traits>

#ifdef __CUDACC__
#define LOSSD_INLINE __device__ __forceinline__
#else
#define LOSSD_INLINE inline
#endif

namespace lossd::kernels {

template <typename Mask, typename F>
LOSSD_INLINE F Select(Mask mask, F yes, F no) {
  if constexpr (std::is_integral_v<Mask>) {
    return mask ? yes : no;
  } else {
    return select(mask, yes, no);
  }
}

#ifdef __CUDACC__

LOSSD_INLINE float Abs(float x) { return fabsf(x); }
LOSSD_INLINE float Min(float a, float b) { return fminf(a, b); }
LOSSD_INLINE float Max(float a, float b) { return fmaxf(a, b); }
LOSSD_INLINE float Tanh(float x) { return tanhf(x); }

// exp(x * factor). Flushes subnormal results to zero, for three instructions fewer than __expf.
LOSSD_INLINE float Exp(float x, float factor = 1) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * (factor * 1.44269504f)));
  return result;
}

// The hardware's exp and log are off by up to 2e-7 near 1, so small arguments take a series. That
// keeps the relative error under 4e-6 at a third of the cost of expm1f and log1pf.
inline constexpr float kSeriesBelow = 0.0625f;

LOSSD_INLINE float Expm1(float x) {
  const float series = x * (1 + x * (1.f / 2 + x * (1.f / 6 + x * (1.f / 24))));
  return Select(Abs(x) < kSeriesBelow, series, Exp(x) - 1);
}

LOSSD_INLINE float Log1p(float x) {
  const float series = x * (1 + x * (-1.f / 2 + x * (1.f / 3 + x * (-1.f / 4))));
  float log2;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(log2) : "f"(1 + x));
  return Select(Abs(x) < kSeriesBelow, series, log2 * 0.69314718f);
}

#else

template <typename F>
F Abs(F x) {
  using std::abs;
  return abs(x);
}

template <typename F>
F Min(F a, F b) {
  return Select(a < b, a, b);
}

template <typename F>
F Max(F a, F b) {
  return Select(a > b, a, b);
}

template <typename F>
F Tanh(F x) {
  using std::tanh;
  return tanh(x);
}

template <typename F>
F Exp(F x, F factor = F(1.f)) {
  using std::exp;
  return exp(x * factor);
}

template <typename F>
F Expm1(F x) {
  using std::expm1;
  return expm1(x);
}

template <typename F>
F Log1p(F x) {
  using std::log1p;
  return log1p(x);
}

#endif

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_LANES_H_
