// lossd._core: lossd::kernels on the caller's arrays. client/python/lossd/_core.pyi has its types.

#include "lossd/binding/python.h"

NB_MODULE(_core, module) {
  lossd::binding::BindFusedLoss(module);
  lossd::binding::BindDistribution(module);
  lossd::binding::BindOperators(module);
  lossd::binding::BindXla(module);
}
