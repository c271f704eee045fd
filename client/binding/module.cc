// lossd._core: lossd::kernels and lossd::client on the caller's arrays.
// client/python/lossd/_core.pyi has its types.

#include "lossd/binding/python.h"

NB_MODULE(_core, module) {
  nanobind::set_leak_warnings(false);  // Python itself does not free everything at its exit.
  lossd::binding::BindThreads(module);
  lossd::binding::BindFusedLoss(module);
  lossd::binding::BindDistribution(module);
  lossd::binding::BindOperators(module);
  lossd::binding::BindXla(module);
  lossd::binding::BindHostTensor(module);
  lossd::binding::BindClient(module);
  lossd::binding::BindTeachers(module);
  lossd::binding::BindServedLoss(module);
}
