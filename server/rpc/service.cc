#include "lossd/server/rpc/service.h"

#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "lossd/server/rpc/handlers/handler.h"
#include "lossd/server/rpc/handlers/unary.h"
#include "lossd/server/rpc/messages/message_bytes.h"
#include "lossd/v1/service.grpc.pb.h"

namespace lossd::server {
namespace {

using Bytes = grpc::ByteBuffer;
using Bidirectional = grpc::ServerBidiReactor<Bytes, Bytes>;
using Writer = grpc::ServerWriteReactor<Bytes>;
using Context = grpc::CallbackServerContext;

std::string Authorization(const Context& context) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

// The generated service, with each of those methods taking and giving bytes.
template <template <typename> typename... Methods>
struct Raw {
  using Type = v1::LossService::Service;
};

template <template <typename> typename Method, template <typename> typename... Others>
struct Raw<Method, Others...> {
  using Type = Method<typename Raw<Others...>::Type>;
};

using Rpcs = v1::LossService;
using RawService =
    Raw<Rpcs::WithRawCallbackMethod_Compute, Rpcs::WithRawCallbackMethod_ComputeDistribution,
        Rpcs::WithRawCallbackMethod_Teach, Rpcs::WithRawCallbackMethod_PutHead,
        Rpcs::WithRawCallbackMethod_ReadAccumulator, Rpcs::WithRawCallbackMethod_ReadTeacherHead,
        Rpcs::WithRawCallbackMethod_ReadTeacherStates, Rpcs::WithRawCallbackMethod_ClaimHead,
        Rpcs::WithRawCallbackMethod_ListHeads, Rpcs::WithRawCallbackMethod_DropHead,
        Rpcs::WithRawCallbackMethod_DropAccumulator, Rpcs::WithRawCallbackMethod_Prefetch,
        Rpcs::WithRawCallbackMethod_ListTeachers, Rpcs::WithRawCallbackMethod_DropTeacher,
        Rpcs::WithRawCallbackMethod_GetServerInfo>::Type;

class Service final : public RawService {
 public:
  Service(State& state, Metrics& metrics, OpenStreams& streams)
      : state_(state), metrics_(metrics), streams_(streams) {}

  Bidirectional* Compute(Context* context) override {
    return Start<Bidirectional>(context, NewComputeHandler);
  }

  Bidirectional* ComputeDistribution(Context* context) override {
    return Start<Bidirectional>(context, NewDistributionHandler);
  }

  Bidirectional* Teach(Context* context) override {
    return Start<Bidirectional>(context, NewTeachHandler);
  }

  grpc::ServerReadReactor<Bytes>* PutHead(Context* context, Bytes* response) override {
    return Start<grpc::ServerReadReactor<Bytes>>(context, NewPutHeadHandler, nullptr, response);
  }

  Writer* ReadAccumulator(Context* context, const Bytes* request) override {
    return Start<Writer>(context, NewReadAccumulatorHandler, request);
  }

  Writer* ReadTeacherHead(Context* context, const Bytes* request) override {
    return Start<Writer>(context, NewReadTeacherHeadHandler, request);
  }

  Writer* ReadTeacherStates(Context* context, const Bytes* request) override {
    return Start<Writer>(context, NewReadTeacherStatesHandler, request);
  }

#define LOSSD_UNARY(Rpc)                                                                 \
  grpc::ServerUnaryReactor* Rpc(Context* context, const Bytes* request, Bytes* response) \
      override {                                                                         \
    return Unary<v1::Rpc##Request, v1::Rpc##Response>(context, request, response);       \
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
                 const Bytes* request = nullptr, Bytes* response = nullptr) {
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
  template <typename Request, typename Response>
  grpc::ServerUnaryReactor* Unary(Context* context, const Bytes* in, Bytes* out) {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    const auto answer = [this, context, in, out]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(Tenant * tenant, FindTenant(Authorization(*context)));
      Request request;
      Response response;
      ABSL_RETURN_IF_ERROR(Parse(*in, request));
      ABSL_RETURN_IF_ERROR(Answer(state_, *tenant, request, response));
      *out = Serialize(response);
      return absl::OkStatus();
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
