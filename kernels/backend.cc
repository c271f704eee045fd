#include "lossd/kernels/backend.h"

#include <string_view>

#include "absl/log/log.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "lossd/kernels/cpu/cpu_backend.h"
#include "lossd/kernels/cuda/open.h"

namespace lossd::kernels {

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const BackendOptions& options) {
  std::string_view device = options.device;
  if (device == "auto") {
    absl::StatusOr<std::unique_ptr<Backend>> gpu = OpenCudaBackend(0, options.portable_kernels);
    if (gpu.ok()) return gpu;
    LOG(INFO) << "using the CPU, since " << gpu.status().message();
    device = "cpu";
  }
  if (device == "cpu") return OpenCpuBackend();
  int index = 0;
  if (device == "cuda" ||
      (absl::ConsumePrefix(&device, "cuda:") && absl::SimpleAtoi(device, &index) && index >= 0)) {
    return OpenCudaBackend(index, options.portable_kernels);
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "the device is \"%s\", but must be auto, cpu, cuda or cuda:N", options.device));
}

}  // namespace lossd::kernels
