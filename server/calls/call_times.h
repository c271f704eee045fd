#ifndef LOSSD_SERVER_CALLS_CALL_TIMES_H_
#define LOSSD_SERVER_CALLS_CALL_TIMES_H_

#include <optional>
#include <utility>

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "lossd/server/base/outcome.h"

namespace lossd::server {

// When things happened to a call.
struct CallTimes {
  absl::Time opened = absl::Now();
  std::optional<absl::Duration> for_teachers;
  absl::Time admitted;
  absl::Time received;         // The latest piece.
  absl::Time started;          // The first chunk.
  absl::Time active = opened;  // The latest change of any kind.

  // For a loss that has just been formed.
  Outcome OutcomeOf(kernels::LossResult result, double flops) const {
    return {.result = std::move(result),
            .flops = flops,
            .queue_time = admitted - opened,
            .receive_time = received - admitted,
            .compute_time = absl::Now() - started,
            .teacher_time = for_teachers};
  }
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CALLS_CALL_TIMES_H_
