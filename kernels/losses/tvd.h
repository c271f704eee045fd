#ifndef LOSSD_KERNELS_LOSSES_TVD_H_
#define LOSSD_KERNELS_LOSSES_TVD_H_

#include "lossd/kernels/losses/distillation_row.h"
#include "lossd/kernels/losses/lanes.h"

namespace lossd::kernels {

// sum |q - p| / 2. A tie has slope 0.
struct TvdTerm {
  template <typename F>
  LOSSD_INLINE Term<F> operator()(const Probabilities<F>& at) const {
    const F half_sign =
        Select(at.log_q > at.log_p, F(0.5f), Select(at.log_q < at.log_p, F(-0.5f), F(0.f)));
    return {.value = 0.5f * Abs(at.q - at.p), .slope = half_sign * at.q};
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_TVD_H_
