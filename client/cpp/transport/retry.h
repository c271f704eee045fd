// What is safe to try again, and when.

#ifndef LOSSD_CLIENT_TRANSPORT_RETRY_H_
#define LOSSD_CLIENT_TRANSPORT_RETRY_H_

#include <optional>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "lossd/client/transport/deadline.h"

namespace lossd::client::internal {

// The least time to wait before trying again, or nothing if that is of no use.
std::optional<absl::Duration> LeastWait(const absl::Status& status);

// Repeats `attempt`, with jittered backoff, while it fails with UNAVAILABLE, ABORTED, the CANCELLED
// of a server that shuts down, or a RESOURCE_EXHAUSTED that says when to come back. Returns the
// last failure once there is no time for another attempt, or CANCELLED once the deadline is
// stopped.
absl::Status Retry(const Deadline& deadline, absl::FunctionRef<absl::Status()> attempt);

// The same failure, with `more` at the end of its message.
absl::Status Appended(const absl::Status& status, std::string_view more);

// Whether the server lacks, or has another form of, something that a call named.
inline bool IsMissing(const absl::Status& status) {
  return absl::IsNotFound(status) || absl::IsFailedPrecondition(status);
}

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TRANSPORT_RETRY_H_
