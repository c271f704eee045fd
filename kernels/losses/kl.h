#ifndef LOSSD_KERNELS_LOSSES_KL_H_
#define LOSSD_KERNELS_LOSSES_KL_H_

#include "lossd/kernels/losses/distillation_row.h"
#include "lossd/kernels/losses/lanes.h"

namespace lossd::kernels {

// KL(p || q) or, reversed, KL(q || p).
template <bool kReverse>
struct KlTerm {
  template <typename F>
  LOSSD_INLINE Term<F> operator()(const Probabilities<F>& at) const {
    const F gap = at.log_p - at.log_q;
    const F excess = Select(gap < 1.f, at.q * Expm1(gap), at.p - at.q);  // p - q, not cancelling
    if constexpr (kReverse) {
      return {.value = excess - at.q * gap, .slope = -at.q * gap};
    } else {
      return {.value = at.p * gap - excess, .slope = -excess};
    }
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_KL_H_
