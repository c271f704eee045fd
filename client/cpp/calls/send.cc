#include "lossd/client/calls/send.h"

#include "absl/status/status_macros.h"
#include "lossd/client/teachers/lookup.h"
#include "lossd/client/transport/holds.h"
#include "lossd/client/transport/retry.h"

namespace lossd::client::internal {

absl::StatusOr<Reply> Send(Connections& connections, const Call& call, const Deadline& deadline,
                           std::optional<Exchange>& open) {
  // A GPU may still be making the rows, and gRPC's threads must not wait for that.
  for (const auto& [input, rows] : call.inputs) ABSL_RETURN_IF_ERROR(rows.AwaitFirst());
  absl::StatusOr<Reply> reply;
  const auto attempt = [&] {
    connections.holds().Renew(deadline);
    reply = open.emplace(connections, call, deadline).Forward();
    if (!reply.ok() || !call.header.await_backward()) open.reset();
    return reply.status();
  };
  absl::Status status = connections.Retry(deadline, attempt);
  for (Restores restores(connections); IsMissing(status) && restores.Again();) {
    for (const auto& head : call.heads) ABSL_RETURN_IF_ERROR(head->Restore(connections, deadline));
    ABSL_RETURN_IF_ERROR(AwaitTeachers(connections, call.tokens(), deadline));
    status = connections.Retry(deadline, attempt);
  }
  ABSL_RETURN_IF_ERROR(status);
  return reply;
}

}  // namespace lossd::client::internal
