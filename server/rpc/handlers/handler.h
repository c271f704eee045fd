// The logic of a streaming RPC, apart from gRPC's rules for reactors; see stream.h.

#ifndef LOSSD_SERVER_RPC_HANDLERS_HANDLER_H_
#define LOSSD_SERVER_RPC_HANDLERS_HANDLER_H_

#include <functional>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lossd/server/state/metrics.h"
#include "lossd/server/state/state.h"
#include "lossd/v1/accumulator.pb.h"
#include "lossd/v1/compute.pb.h"
#include "lossd/v1/distribution.pb.h"
#include "lossd/v1/head.pb.h"
#include "lossd/v1/hold.pb.h"
#include "lossd/v1/teacher.pb.h"

namespace lossd::server {

struct HandlerContext {
  State& state;
  Tenant& tenant;
  Metrics& metrics;
  std::function<void()> wake;  // Has Poll called soon. Safe from any thread, at any later time.
};

// Its methods run on a worker, one at a time. An error from any of them ends the RPC.
template <typename RequestType, typename ResponseType>
class Handler {
 public:
  using Request = RequestType;
  using Response = ResponseType;

  struct Move {
    std::optional<Response> send;
    bool done = false;  // With `send`, which is then the only response, in a client-streaming RPC.
    std::shared_ptr<const void> held;  // Until `send` has been written, even if the RPC ends first.
  };

  virtual ~Handler() = default;

  // Whether the next message may be read. The first always is.
  virtual bool CanRead() const { return true; }

  virtual absl::Status OnMessage(Request request) = 0;
  virtual absl::Status OnInputEnd() { return absl::OkStatus(); }

  // Called after each event, unless a response already waits for its turn on the wire.
  virtual absl::StatusOr<Move> Poll() = 0;

  // A failure that does not wait for such a response.
  virtual absl::Status status() const { return absl::OkStatus(); }

  // When to give up on the client, if that is not a matter of how long since its last message.
  virtual std::optional<absl::Time> client_deadline() const { return std::nullopt; }

  // Called once, just before the handler is destroyed.
  virtual void OnEnd(const absl::Status& /*status*/) {}
};

using ComputeHandler = Handler<v1::ComputeRequest, v1::ComputeResponse>;
using DistributionHandler =
    Handler<v1::ComputeDistributionRequest, v1::ComputeDistributionResponse>;
using TeachHandler = Handler<v1::TeachRequest, v1::TeachResponse>;
using HoldHandler = Handler<v1::HoldRequest, v1::HoldResponse>;
using PutHeadHandler = Handler<v1::PutHeadRequest, v1::PutHeadResponse>;
using ReadAccumulatorHandler = Handler<v1::ReadAccumulatorRequest, v1::ReadAccumulatorResponse>;
using ReadTeacherHeadHandler = Handler<v1::ReadTeacherHeadRequest, v1::ReadTeacherHeadResponse>;
using ReadTeacherStatesHandler =
    Handler<v1::ReadTeacherStatesRequest, v1::ReadTeacherStatesResponse>;

std::unique_ptr<ComputeHandler> NewComputeHandler(HandlerContext context);
std::unique_ptr<DistributionHandler> NewDistributionHandler(HandlerContext context);
std::unique_ptr<TeachHandler> NewTeachHandler(HandlerContext context);
std::unique_ptr<HoldHandler> NewHoldHandler(HandlerContext context);
std::unique_ptr<PutHeadHandler> NewPutHeadHandler(HandlerContext context);
std::unique_ptr<ReadAccumulatorHandler> NewReadAccumulatorHandler(HandlerContext context);
std::unique_ptr<ReadTeacherHeadHandler> NewReadTeacherHeadHandler(HandlerContext context);
std::unique_ptr<ReadTeacherStatesHandler> NewReadTeacherStatesHandler(HandlerContext context);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_HANDLERS_HANDLER_H_
