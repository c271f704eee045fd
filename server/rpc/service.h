#ifndef LOSSD_SERVER_RPC_SERVICE_H_
#define LOSSD_SERVER_RPC_SERVICE_H_

#include <memory>
#include <string_view>

#include "lossd/server/rpc/messages/message_bytes.h"
#include "lossd/server/rpc/raw_service.h"
#include "lossd/server/rpc/stream.h"
#include "lossd/server/state/metrics.h"
#include "lossd/server/state/state.h"

namespace lossd::server {

inline constexpr char kServiceName[] = "lossd.v1.LossService";

// It finds each RPC's tenant, before any message is read, and hands the RPC to its handler.
class LossService final : public RawService {
 public:
  // `state` and `metrics` outlive it.
  LossService(State& state, Metrics& metrics, int64_t parsing_bytes);

  // Ends the RPCs whose clients have stalled.
  void Tick();

  // Without the unary RPCs, which hold nothing.
  int64_t open_streams() const { return streams_.size(); }

 private:
  template <typename Handler>
  void HeadRoute(std::string_view name, std::unique_ptr<Handler> (*make)(HandlerContext));

  State& state_;
  Metrics& metrics_;
  Parser parser_;
  OpenStreams streams_;
  OpenStreams unary_;  // Apart, so that a server that is full can still be asked and emptied.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_SERVICE_H_
