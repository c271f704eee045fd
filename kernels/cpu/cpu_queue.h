#ifndef LOSSD_KERNELS_CPU_CPU_QUEUE_H_
#define LOSSD_KERNELS_CPU_CPU_QUEUE_H_

#include <memory>

#include "absl/status/statusor.h"
#include "lossd/kernels/queue.h"

namespace lossd::kernels {

absl::StatusOr<std::unique_ptr<Queue>> OpenCpuQueue();

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CPU_CPU_QUEUE_H_
