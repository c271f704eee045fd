#ifndef LOSSD_SERVER_CALLS_CALL_STREAMS_H_
#define LOSSD_SERVER_CALLS_CALL_STREAMS_H_

#include <functional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace lossd::server {

// A call's own stream and its lanes. Not thread-safe.
class CallStreams {
 public:
  CallStreams(std::function<void()> wake, int lanes) : wakes_{std::move(wake)}, lanes_(lanes) {}

  // INVALID_ARGUMENT unless the call is `admitted`, and a lane that it declared is still to come.
  absl::Status Join(std::function<void()> wake, bool admitted) {
    if (!admitted || std::ssize(wakes_) > lanes_) {
      return absl::InvalidArgumentError(
          absl::StrFormat("the call has no room for another lane; it declared %d", lanes_));
    }
    wakes_.push_back(std::move(wake));
    return absl::OkStatus();
  }

  // One of them has sent its last message.
  void EndInput() { ++ended_; }
  bool all_input_ended() const { return ended_ > lanes_; }

  void Wake() const {
    for (const auto& wake : wakes_) wake();
  }

 private:
  std::vector<std::function<void()>> wakes_;
  int lanes_;
  int ended_ = 0;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CALLS_CALL_STREAMS_H_
