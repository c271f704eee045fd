// Keeps a caller without a token from having any message read. gRPC's own health and reflection
// services would receive and parse one of any size that the port allows.

#ifndef LOSSD_SERVER_RPC_STOCK_SERVICES_H_
#define LOSSD_SERVER_RPC_STOCK_SERVICES_H_

#include <atomic>
#include <string>

#include "grpcpp/server_builder.h"
#include "lossd/server/rpc/raw_service.h"
#include "lossd/server/tenants/access.h"

namespace lossd::server {

// The value of the metadata "authorization"; empty if there is none.
std::string Authorization(const grpc::ServerContextBase& context);

// grpc.health.v1.Health's Check, for the server as a whole: it never reads which service is meant.
class UnreadHealth final : public RawService {
 public:
  UnreadHealth();

  void StopServing() { serving_ = false; }

 private:
  std::atomic<bool> serving_ = true;
};

// Puts `health` in the place of gRPC's, and makes reflection need a token. Both arguments outlive
// the server.
void GuardStockServices(grpc::ServerBuilder& builder, const Access& access, UnreadHealth& health);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_STOCK_SERVICES_H_
