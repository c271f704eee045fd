#ifndef LOSSD_SERVER_RPC_SERVER_H_
#define LOSSD_SERVER_RPC_SERVER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "lossd/server/rpc/tls.h"
#include "lossd/server/state/metrics.h"
#include "lossd/server/state/state.h"

namespace lossd::server {

// LossService, with gRPC's health and reflection services.
class RpcServer {
 public:
  struct Options {
    std::string listen;                  // HOST:PORT
    bool allow_unauthenticated = false;  // Needed beyond loopback without tokens or a client CA.
    TlsFiles tls;
    std::string health_listen;  // HOST:PORT for the health service alone, without TLS; or empty.
  };

  // Fails if the port is taken. `state` and `metrics` outlive the server.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const Options& options, State& state,
                                                          Metrics& metrics);

  // Cancels the RPCs that are left.
  virtual ~RpcServer() = default;

  // HOST:PORT, with the port that was chosen if it was given as 0.
  virtual std::string address() const = 0;

  // Ends the streams whose clients have stalled. Call it a few times a second.
  virtual void Tick() = 0;

  virtual int64_t open_streams() const = 0;

  // From now on health checks fail.
  virtual void StopServing() = 0;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_SERVER_H_
