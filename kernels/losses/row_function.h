#ifndef LOSSD_KERNELS_LOSSES_ROW_FUNCTION_H_
#define LOSSD_KERNELS_LOSSES_ROW_FUNCTION_H_

#include <variant>

#include "lossd/kernels/losses/cosine.h"
#include "lossd/kernels/losses/cross_entropy_row.h"
#include "lossd/kernels/losses/distillation_row.h"
#include "lossd/kernels/losses/jsd.h"
#include "lossd/kernels/losses/kl.h"
#include "lossd/kernels/losses/log_prob_row.h"
#include "lossd/kernels/losses/tvd.h"

namespace lossd::kernels {

// Every row function. Each back end compiles its loop once for each of them.
using RowFunction = std::variant<LogProbRow,                                  //
                                 CrossEntropyRow,                             //
                                 DistillationRow<Pointwise<JsdTerm<true>>>,   //
                                 DistillationRow<Pointwise<JsdTerm<false>>>,  //
                                 DistillationRow<Pointwise<KlTerm<true>>>,    //
                                 DistillationRow<Pointwise<KlTerm<false>>>,   //
                                 DistillationRow<Pointwise<TvdTerm>>,         //
                                 DistillationRow<CosineDistance>>;

inline float SharpnessOf(const RowFunction& function) {
  return std::visit([](const auto& chosen) { return chosen.sharpness; }, function);
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_LOSSES_ROW_FUNCTION_H_
