#ifndef LOSSD_SERVER_RPC_SUPERVISOR_H_
#define LOSSD_SERVER_RPC_SUPERVISOR_H_

#include <functional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "lossd/server/rpc/server.h"
#include "lossd/server/state/state.h"

namespace lossd::server {

// Looks after a server until it should end: it times out clients, expires leases, follows the
// tenants file, and drains on SIGTERM. Fails, after failing health checks, if the device does.
//
// next_signal(patience) waits that long for SIGINT or SIGTERM, and returns 0 or less if none came.
absl::Status Supervise(State& state, RpcServer& server, absl::Duration grace_period,
                       const std::function<int(absl::Duration)>& next_signal);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_SUPERVISOR_H_
