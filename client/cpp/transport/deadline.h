#ifndef LOSSD_CLIENT_TRANSPORT_DEADLINE_H_
#define LOSSD_CLIENT_TRANSPORT_DEADLINE_H_

#include <algorithm>
#include <stop_token>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace lossd::client::internal {

// When an operation must end: at a time, or as soon as its caller or its client says so.
struct Deadline {
  bool stopped() const { return caller.stop_requested() || client.stop_requested(); }

  Deadline At(absl::Time other) const { return {other, caller, client, limit}; }

  Deadline Within(absl::Duration most) const {
    const absl::Time end = absl::Now() + most;
    return end < time ? Deadline{end, caller, client, most} : *this;
  }

  // Sleeps, unless that would take until the deadline. Says whether the operation may go on.
  bool Pause(absl::Duration length) const {
    const absl::Time end = absl::Now() + length;
    if (end >= time) return false;
    while (!stopped() && absl::Now() < end) {
      absl::SleepFor(std::min(end - absl::Now(), absl::Milliseconds(20)));
    }
    return !stopped();
  }

  // For the message of an operation that has run out of time.
  std::string GaveUpOn(std::string_view server) const {
    return absl::StrFormat("the client gave up on %s after its timeout of %v", server, limit);
  }

  absl::Time time = absl::InfiniteFuture();
  std::stop_token caller;
  std::stop_token client;
  absl::Duration limit = absl::InfiniteDuration();  // The timeout that set `time`.
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TRANSPORT_DEADLINE_H_
