#include "lossd/client/calls/send.h"

#include "absl/status/status_macros.h"
#include "lossd/client/teachers/lookup.h"
#include "lossd/client/transport/retry.h"

namespace lossd::client::internal {

absl::StatusOr<Reply> Send(Connections& connections, const Call& call, const Deadline& deadline,
                           std::optional<Exchange>& open) {
  // A GPU may still be making the rows, and gRPC's threads must not wait for that.
  for (const auto& [input, rows] : call.inputs) ABSL_RETURN_IF_ERROR(rows.AwaitFirst());
  absl::StatusOr<Reply> reply;
  const auto attempt = [&] {
    reply = open.emplace(connections, call, deadline).Forward();
    if (!reply.ok() || !call.header.await_backward()) open.reset();
    return reply.status();
  };
  absl::Status status = connections.Retry(deadline, attempt);
  for (int restores = 0; IsMissing(status) && restores < kMaxRestores; ++restores) {
    bool uploaded = false;
    for (const auto& head : call.heads) {
      ABSL_ASSIGN_OR_RETURN(const bool was_missing, head->Restore(connections, deadline));
      uploaded |= was_missing;
    }
    ABSL_RETURN_IF_ERROR(AwaitTeachers(connections, call.tokens(), deadline));
    // If the heads are all there, another caller may just have restored them. Twice over, the
    // failure is about something else.
    if (!uploaded && call.tokens().teachers().empty() && restores > 0) break;
    status = connections.Retry(deadline, attempt);
  }
  ABSL_RETURN_IF_ERROR(status);
  return reply;
}

}  // namespace lossd::client::internal
