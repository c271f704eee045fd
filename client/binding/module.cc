// lossd._core: lossd::kernels on the caller's arrays, which come as DLPack.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <stdexcept>

#include "lossd/kernels/backend.h"

NB_MODULE(_core, module) {
  module.def("describe_device", [](const std::string& device) {
    const auto backend = lossd::kernels::OpenBackend({device});
    if (!backend.ok()) throw std::invalid_argument(std::string(backend.status().message()));
    return (*backend)->description();
  });
}
