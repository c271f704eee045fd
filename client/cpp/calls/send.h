#ifndef LOSSD_CLIENT_CALLS_SEND_H_
#define LOSSD_CLIENT_CALLS_SEND_H_

#include <optional>

#include "absl/status/statusor.h"
#include "lossd/client/calls/call.h"
#include "lossd/client/calls/exchange.h"
#include "lossd/client/transport/connections.h"

namespace lossd::client::internal {

// Sends the call until it gets through, uploads any head that the server has lost, and waits for
// any lost teacher to come back. If the call awaits a Backward message, it is left in `open`.
absl::StatusOr<Reply> Send(Connections& connections, const Call& call, const Deadline& deadline,
                           std::optional<Exchange>& open);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_CALLS_SEND_H_
