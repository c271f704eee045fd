#include "lossd/server/rpc/server.h"

#include <arpa/inet.h>

#include <chrono>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/grpcpp.h"
#include "grpcpp/health_check_service_interface.h"
#include "lossd/server/limits.h"
#include "lossd/server/rpc/decode.h"
#include "lossd/server/rpc/handler.h"
#include "lossd/server/rpc/stream.h"
#include "lossd/v1/service.grpc.pb.h"

namespace lossd::server {
namespace {

using Context = grpc::CallbackServerContext;

bool IsLoopback(const std::string& host) {
  in_addr address;
  if (inet_pton(AF_INET, host.c_str(), &address) == 1)
    return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET;
  return host == "localhost" || host == "[::1]";
}

void EncodeHead(const HeadKey& key, const kernels::HeadSpec& spec, v1::HeadSpec& out) {
  out.mutable_ref()->set_name(key.name);
  out.mutable_ref()->set_version(key.version);
  out.mutable_weight()->set_dtype(EncodeType(spec.dtype));
  out.mutable_weight()->add_shape(spec.vocab);
  out.mutable_weight()->add_shape(spec.hidden);
  out.set_has_bias(spec.has_bias);
  out.set_logit_scale(spec.logit_scale);
  if (spec.softcap) out.set_softcap(*spec.softcap);
}

class Service final : public v1::LossService::CallbackService {
 public:
  Service(State& state, Metrics& metrics) : state_(state), metrics_(metrics) {}

  OpenStreams& streams() { return streams_; }

  grpc::ServerBidiReactor<v1::ComputeRequest, v1::ComputeResponse>* Compute(
      Context* context) override {
    return Start<grpc::ServerBidiReactor<v1::ComputeRequest, v1::ComputeResponse>>(
        context, NewComputeHandler);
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

  grpc::ServerUnaryReactor* ListHeads(Context* context, const v1::ListHeadsRequest* request,
                                      v1::ListHeadsResponse* response) override {
    return Answer(context, *request, [=](Tenant& tenant) {
      const auto name = request->has_name() ? std::optional(request->name()) : std::nullopt;
      for (const auto& [key, spec] : tenant.heads.List(name)) {
        EncodeHead(key, spec, *response->add_heads());
      }
    });
  }

  grpc::ServerUnaryReactor* DropHead(Context* context, const v1::DropHeadRequest* request,
                                     v1::DropHeadResponse* response) override {
    return Answer(context, *request, [=](Tenant& tenant) {
      const auto version =
          request->has_version() ? std::optional(request->version()) : std::nullopt;
      response->set_dropped(tenant.heads.Drop(request->name(), version));
    });
  }

  grpc::ServerUnaryReactor* DropAccumulator(Context* context,
                                            const v1::DropAccumulatorRequest* request,
                                            v1::DropAccumulatorResponse* response) override {
    return Answer(context, *request, [=](Tenant& tenant) {
      response->set_dropped(tenant.accumulators.Drop(request->name()));
    });
  }

  grpc::ServerUnaryReactor* GetServerInfo(Context* context, const v1::GetServerInfoRequest* request,
                                          v1::GetServerInfoResponse* response) override {
    return Answer(context, *request, [this, response](Tenant&) {
      response->set_version(LOSSD_VERSION);
      response->set_device(state_.backend->description());
      response->set_workspace_bytes(state_.options.workspace_bytes);
      for (const auto& [use, budget] : state_.budgets()) {
        (*response->mutable_reserved_bytes())[use] = budget->reserved_bytes();
      }
    });
  }

 private:
  absl::StatusOr<Tenant*> FindTenant(const Context& /*context*/) { return &state_.GetTenant(""); }

  template <typename Reactor, typename Handler>
  Reactor* Start(Context* context, std::unique_ptr<Handler> (*make)(HandlerContext),
                 const typename Handler::Request* request = nullptr,
                 typename Handler::Response* response = nullptr) {
    return std::make_shared<Stream<Reactor, Handler>>(*context, state_, streams_, request, response)
        ->Start([this, tenant = FindTenant(*context),
                 make](std::function<void()> wake) -> absl::StatusOr<std::unique_ptr<Handler>> {
          ABSL_RETURN_IF_ERROR(tenant.status());
          return make({state_, **tenant, metrics_, std::move(wake)});
        });
  }

  // Answers a unary RPC on a worker, since a store's lock may be held through an allocation.
  grpc::ServerUnaryReactor* Answer(Context* context, const google::protobuf::Message& request,
                                   std::function<void(Tenant&)> answer) {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    state_.workers.Post([this, context, &request, reactor, answer = std::move(answer)] {
      const absl::StatusOr<Tenant*> tenant = FindTenant(*context);
      const absl::Status status = tenant.ok() ? RefuseUnknownFields(request) : tenant.status();
      if (status.ok()) answer(**tenant);
      reactor->Finish(ToGrpc(status, *context));
    });
    return reactor;
  }

  State& state_;
  Metrics& metrics_;
  OpenStreams streams_;
};

class GrpcServer final : public RpcServer {
 public:
  GrpcServer(State& state, Metrics& metrics) : service_(state, metrics) {}

  ~GrpcServer() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Listen(const Options& options) {
    const std::string& listen = options.listen;
    const size_t colon = listen.rfind(':');
    if (colon == std::string::npos) {
      return absl::InvalidArgumentError(
          absl::StrFormat("--listen is %s, but must be HOST:PORT", Quote(listen)));
    }
    const std::string host = listen.substr(0, colon);
    if (!IsLoopback(host) && !options.allow_unauthenticated) {
      return absl::InvalidArgumentError(
          absl::StrFormat("anyone who can reach %s could use the server and its heads; listen on "
                          "127.0.0.1, or pass --allow_unauthenticated",
                          listen));
    }
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);  // Or a stale server takes calls.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 10'000);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    builder.RegisterService(&service_);
    int port = 0;
    builder.AddListeningPort(listen, grpc::InsecureServerCredentials(), &port);
    server_ = builder.BuildAndStart();
    if (!server_) {
      return absl::UnavailableError(absl::StrFormat(
          "cannot listen on %s: the port is in use, or the address is not this machine's; choose "
          "another with --listen",
          listen));
    }
    address_ = absl::StrFormat("%s:%d", host, port);
    server_->GetHealthCheckService()->SetServingStatus(v1::LossService::service_full_name(), true);
    return absl::OkStatus();
  }

  std::string address() const override { return address_; }
  void Tick() override { service_.streams().Tick(); }
  int64_t open_streams() const override { return service_.streams().size(); }
  void StopServing() override { server_->GetHealthCheckService()->Shutdown(); }

 private:
  mutable Service service_;
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const Options& options, State& state,
                                                            Metrics& metrics) {
  auto server = std::make_unique<GrpcServer>(state, metrics);
  ABSL_RETURN_IF_ERROR(server->Listen(options));
  return server;
}

}  // namespace lossd::server
