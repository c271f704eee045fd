#include "lossd/server/rpc/service.h"

#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "lossd/server/rpc/decode.h"
#include "lossd/server/rpc/handler.h"
#include "lossd/server/rpc/unary.h"
#include "lossd/v1/service.grpc.pb.h"

namespace lossd::server {
namespace {

using Context = grpc::CallbackServerContext;

std::string Authorization(const Context& context) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

class Service final : public v1::LossService::CallbackService {
 public:
  Service(State& state, Metrics& metrics, OpenStreams& streams)
      : state_(state), metrics_(metrics), streams_(streams) {}

  grpc::ServerBidiReactor<v1::ComputeRequest, v1::ComputeResponse>* Compute(
      Context* context) override {
    return Start<grpc::ServerBidiReactor<v1::ComputeRequest, v1::ComputeResponse>>(
        context, NewComputeHandler);
  }

  using DistributionReactor =
      grpc::ServerBidiReactor<v1::ComputeDistributionRequest, v1::ComputeDistributionResponse>;
  DistributionReactor* ComputeDistribution(Context* context) override {
    return Start<DistributionReactor>(context, NewDistributionHandler);
  }

  grpc::ServerBidiReactor<v1::TeachRequest, v1::TeachResponse>* Teach(Context* context) override {
    return Start<grpc::ServerBidiReactor<v1::TeachRequest, v1::TeachResponse>>(context,
                                                                               NewTeachHandler);
  }

  grpc::ServerReadReactor<v1::PutHeadRequest>* PutHead(Context* context,
                                                       v1::PutHeadResponse* response) override {
    return Start<grpc::ServerReadReactor<v1::PutHeadRequest>>(context, NewPutHeadHandler, nullptr,
                                                              response);
  }

  grpc::ServerWriteReactor<v1::ReadAccumulatorResponse>* ReadAccumulator(
      Context* context, const v1::ReadAccumulatorRequest* request) override {
    return Start<grpc::ServerWriteReactor<v1::ReadAccumulatorResponse>>(
        context, NewReadAccumulatorHandler, request);
  }

#define LOSSD_UNARY(Rpc)                                                           \
  grpc::ServerUnaryReactor* Rpc(Context* context, const v1::Rpc##Request* request, \
                                v1::Rpc##Response* response) override {            \
    return Unary(context, *request, *response);                                    \
  }
  LOSSD_UNARY(ClaimHead)
  LOSSD_UNARY(ListHeads)
  LOSSD_UNARY(DropHead)
  LOSSD_UNARY(DropAccumulator)
  LOSSD_UNARY(Prefetch)
  LOSSD_UNARY(ListTeachers)
  LOSSD_UNARY(DropTeacher)
  LOSSD_UNARY(GetServerInfo)
#undef LOSSD_UNARY

 private:
  absl::StatusOr<Tenant*> FindTenant(const std::string& authorization) {
    const absl::StatusOr<TenantsFile::Holder> holder = state_.access.Authenticate(authorization);
    if (holder.ok()) return &state_.GetTenant(holder->tenant, holder->quota_bytes);
    metrics_.CountUnauthenticated();
    return holder.status();
  }

  template <typename Reactor, typename Handler>
  Reactor* Start(Context* context, std::unique_ptr<Handler> (*make)(HandlerContext),
                 const typename Handler::Request* request = nullptr,
                 typename Handler::Response* response = nullptr) {
    const std::string authorization = Authorization(*context);
    const auto make_handler =
        [this, authorization,
         make](std::function<void()> wake) -> absl::StatusOr<std::unique_ptr<Handler>> {
      ABSL_ASSIGN_OR_RETURN(Tenant * tenant, FindTenant(authorization));
      return make({state_, *tenant, metrics_, std::move(wake)});
    };
    const auto still_allowed = [this, authorization] {
      return state_.access.Authenticate(authorization).status();
    };
    return std::make_shared<Stream<Reactor, Handler>>(*context, state_, streams_, request, response)
        ->Start(make_handler, still_allowed);
  }

  // Answers on a worker, since a store's lock may be held through an allocation.
  grpc::ServerUnaryReactor* Unary(Context* context, const auto& request, auto& response) {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    const auto answer = [this, context, &request, &response]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(Tenant * tenant, FindTenant(Authorization(*context)));
      ABSL_RETURN_IF_ERROR(RefuseUnknownFields(request));
      return Answer(state_, *tenant, request, response);
    };
    state_.workers.Post(
        [context, reactor, answer] { reactor->Finish(ToGrpc(answer(), *context)); });
    return reactor;
  }

  State& state_;
  Metrics& metrics_;
  OpenStreams& streams_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewLossService(State& state, Metrics& metrics,
                                              OpenStreams& streams) {
  return std::make_unique<Service>(state, metrics, streams);
}

}  // namespace lossd::server
