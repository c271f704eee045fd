#include "lossd/client/transport/retry.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/random/random.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lossd/kernels/api/protocol.h"

namespace lossd::client::internal {
namespace {

constexpr absl::Duration kFirstBackoff = absl::Milliseconds(20);
constexpr absl::Duration kMaxBackoff = absl::Seconds(1);

}  // namespace

std::optional<absl::Duration> LeastWait(const absl::Status& status) {
  if (absl::IsUnavailable(status) || absl::IsAborted(status) || absl::IsCancelled(status)) {
    return absl::ZeroDuration();
  }
  const std::optional<absl::Cord> hint = status.GetPayload(kRetryAfterMs);
  if (!absl::IsResourceExhausted(status) || !hint) return std::nullopt;
  int64_t milliseconds = 0;
  return absl::SimpleAtoi(std::string(*hint), &milliseconds) ? absl::Milliseconds(milliseconds)
                                                             : absl::ZeroDuration();
}

absl::Status Appended(const absl::Status& status, std::string_view more) {
  absl::Status longer(status.code(), absl::StrCat(status.message(), more));
  status.ForEachPayload(
      [&](std::string_view key, const absl::Cord& value) { longer.SetPayload(key, value); });
  return longer;
}

absl::Status Retry(const Deadline& deadline, absl::FunctionRef<absl::Status()> attempt) {
  absl::Duration backoff = kFirstBackoff;
  while (true) {
    absl::Status status = attempt();
    if (!status.ok() && deadline.stopped()) break;
    const std::optional<absl::Duration> least = LeastWait(status);
    if (!least) return status;

    absl::BitGen random;
    const absl::Duration wait = std::max(*least, backoff) * absl::Uniform(random, 1.0, 1.5);
    if (!deadline.Pause(wait)) {
      if (deadline.stopped()) break;
      return status;
    }
    backoff = std::min(2 * backoff, kMaxBackoff);
  }
  return absl::CancelledError("the operation was stopped, or its client was closed");
}

}  // namespace lossd::client::internal
