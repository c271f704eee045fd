#include "lossd/server/rpc/server.h"

#include <arpa/inet.h>

#include <chrono>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/generic/callback_generic_service.h"
#include "grpcpp/grpcpp.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "lossd/server/base/limits.h"
#include "lossd/server/base/names.h"
#include "lossd/server/rpc/service.h"
#include "lossd/server/rpc/stock_services.h"

namespace lossd::server {
namespace {

constexpr int kProbeMessageBytes = 4 << 10;

bool IsLoopback(const std::string& host) {
  in_addr address;
  if (inet_pton(AF_INET, host.c_str(), &address) == 1) {
    return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET;
  }
  return host == "localhost" || host == "[::1]";
}

absl::StatusOr<std::string> HostOf(std::string_view flag, const std::string& listen) {
  const size_t colon = listen.rfind(':');
  if (colon != std::string::npos) return listen.substr(0, colon);
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %s, but must be HOST:PORT", flag, Quote(listen)));
}

// A gRPC server on one port, with gRPC's health service unless the builder has left it out.
class Port {
 public:
  ~Port() {
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Listen(grpc::ServerBuilder& builder, std::string_view flag,
                      const std::string& listen,
                      const std::shared_ptr<grpc::ServerCredentials>& credentials) {
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);  // Or a stale server takes calls.
    builder.AddListeningPort(listen, credentials, &number_);
    server_ = builder.BuildAndStart();
    if (!server_) {
      return absl::UnavailableError(absl::StrFormat(
          "cannot listen on %s: the port is in use, or the address is not this machine's; choose "
          "another with %s",
          listen, flag));
    }
    health_ = server_->GetHealthCheckService();
    if (health_ != nullptr) health_->SetServingStatus(kServiceName, true);
    return absl::OkStatus();
  }

  int number() const { return number_; }

  void StopServing() {
    if (health_ != nullptr) health_->Shutdown();
  }

 private:
  std::unique_ptr<grpc::Server> server_;
  grpc::HealthCheckServiceInterface* health_ = nullptr;
  int number_ = 0;
};

class GrpcServer final : public RpcServer {
 public:
  GrpcServer(State& state, Metrics& metrics)
      : state_(state),
        parsing_bytes_(state.options.message_bytes() / 4),
        service_(state, metrics, parsing_bytes_) {}

  absl::Status Listen(const Options& options) {
    ABSL_ASSIGN_OR_RETURN(const std::string host, HostOf("--listen", options.listen));
    const bool has_tokens = !state_.options.tenants_file.empty();
    if (!IsLoopback(host) && !has_tokens && options.tls.client_ca.empty() &&
        !options.allow_unauthenticated) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "anyone who can reach %s could use the server and its heads; listen on 127.0.0.1, or "
          "pass --tenants_file, --tls_client_ca or --allow_unauthenticated",
          options.listen));
    }
    LOG_IF(WARNING, !IsLoopback(host) && has_tokens && options.tls.cert.empty())
        << "without --tls_cert, whoever can read the network can read the tokens";
    ABSL_ASSIGN_OR_RETURN(const auto credentials, ServerCredentialsFor(options.tls));

    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 10'000);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    builder.SetResourceQuota(
        grpc::ResourceQuota().Resize(state_.options.message_bytes() - parsing_bytes_));
    builder.RegisterService(&service_);
    if (has_tokens) GuardStockServices(builder, state_.access, health_);
    ABSL_RETURN_IF_ERROR(port_.Listen(builder, "--listen", options.listen, credentials));
    address_ = absl::StrFormat("%s:%d", host, port_.number());
    return options.health_listen.empty() ? absl::OkStatus()
                                         : ListenForProbes(options.health_listen);
  }

  std::string address() const override { return address_; }

  void Tick() override { service_.Tick(); }

  int64_t open_streams() const override { return service_.open_streams(); }

  void StopServing() override {
    health_.StopServing();
    port_.StopServing();
    probe_port_.StopServing();
  }

 private:
  absl::Status ListenForProbes(const std::string& listen) {
    ABSL_RETURN_IF_ERROR(HostOf("--health_listen", listen).status());
    grpc::ServerBuilder builder;
    builder.SetMaxReceiveMessageSize(kProbeMessageBytes);
    builder.RegisterCallbackGenericService(&unimplemented_);
    ABSL_RETURN_IF_ERROR(
        probe_port_.Listen(builder, "--health_listen", listen, grpc::InsecureServerCredentials()));
    LOG(INFO) << "health on port " << probe_port_.number();
    return absl::OkStatus();
  }

  State& state_;
  const int64_t parsing_bytes_;
  LossService service_;
  UnreadHealth health_;
  grpc::CallbackGenericService unimplemented_;
  Port port_;
  Port probe_port_;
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
