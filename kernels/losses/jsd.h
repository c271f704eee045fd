#ifndef LOSSD_KERNELS_LOSSES_JSD_H_
#define LOSSD_KERNELS_LOSSES_JSD_H_

#include "lossd/kernels/losses/distillation_row.h"
#include "lossd/kernels/losses/lanes.h"

namespace lossd::kernels {

// beta KL(p || M) + (1 - beta) KL(q || M), where M = beta p + (1 - beta) q and 0 < beta < 1.
//
// M is never formed, as it can underflow. Call the distribution with the smaller share of M light
// and the other heavy. Then log(M / heavy) = log1p(share * expm1(log light - log heavy)), which
// stays accurate when p is close to q and when beta is close to 0 or 1.
template <bool kTeacherIsLight>
struct JsdTerm {
  float light_share;  // min(beta, 1 - beta)

  template <typename F>
  LOSSD_INLINE Term<F> operator()(const Probabilities<F>& at) const {
    const F gap = kTeacherIsLight ? at.log_p - at.log_q : at.log_q - at.log_p;
    const F capped = Min(gap, F(80.f));  // Beyond this exp overflows, and M is all light.
    const F lift = Log1p(light_share * Expm1(capped));
    const F light = light_share * (kTeacherIsLight ? at.p : at.q) * (capped - lift);
    const F heavy = (light_share - 1) * (kTeacherIsLight ? at.q : at.p) * (lift + (gap - capped));
    return {.value = light + heavy, .slope = kTeacherIsLight ? heavy : light};
  }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_JSD_H_
