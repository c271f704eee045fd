#ifndef LOSSD_SERVER_RPC_SERVICE_H_
#define LOSSD_SERVER_RPC_SERVICE_H_

#include <memory>

#include "grpcpp/impl/service_type.h"
#include "lossd/server/rpc/stream.h"
#include "lossd/server/state/metrics.h"
#include "lossd/server/state/state.h"

namespace lossd::server {

// LossService: it finds each RPC's tenant and hands the RPC to its handler. The arguments outlive
// it.
std::unique_ptr<grpc::Service> NewLossService(State& state, Metrics& metrics, OpenStreams& streams);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_SERVICE_H_
