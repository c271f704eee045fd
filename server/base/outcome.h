#ifndef LOSSD_SERVER_BASE_OUTCOME_H_
#define LOSSD_SERVER_BASE_OUTCOME_H_

#include <optional>

#include "absl/time/time.h"
#include "lossd/kernels/api/batch.h"

namespace lossd::server {

// What a finished call has to report, besides its gradients.
struct Outcome {
  kernels::LossResult result;
  double flops = 0;
  absl::Duration queue_time, receive_time, compute_time;
  std::optional<absl::Duration> teacher_time;  // For teachers by name.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_BASE_OUTCOME_H_
