#include "lossd/server/rpc/stock_services.h"

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "grpc/grpc.h"
#include "grpcpp/ext/health_check_service_server_builder_option.h"
#include "grpcpp/support/server_interceptor.h"

namespace lossd::server {
namespace {

using grpc::experimental::Interceptor;
using grpc::experimental::ServerInterceptorFactoryInterface;
using grpc::experimental::ServerRpcInfo;

// HealthCheckResponse, encoded.
constexpr char kServing[] = "\x08\x01";
constexpr char kNotServing[] = "\x08\x02";

class TokenCheck final : public Interceptor {
 public:
  TokenCheck(const Access& access, grpc::ServerContextBase& context)
      : access_(access), context_(context) {}

  void Intercept(grpc::experimental::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(
            grpc::experimental::InterceptionHookPoints::POST_RECV_INITIAL_METADATA)) {
      if (const auto holder = access_.Authenticate(Authorization(context_)); !holder.ok()) {
        grpc_call_cancel_with_status(context_.c_call(), GRPC_STATUS_UNAUTHENTICATED,
                                     std::string(holder.status().message()).c_str(), nullptr);
      }
    }
    batch->Proceed();
  }

 private:
  const Access& access_;
  grpc::ServerContextBase& context_;
};

class ReflectionGuard final : public ServerInterceptorFactoryInterface {
 public:
  explicit ReflectionGuard(const Access& access) : access_(access) {}

  Interceptor* CreateServerInterceptor(ServerRpcInfo* rpc) override {
    if (!std::string_view(rpc->method()).starts_with("/grpc.reflection.")) return nullptr;
    return new TokenCheck(access_, *rpc->server_context());
  }

 private:
  const Access& access_;
};

}  // namespace

std::string Authorization(const grpc::ServerContextBase& context) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

UnreadHealth::UnreadHealth() {
  Add("/grpc.health.v1.Health/Check", [this](grpc::CallbackServerContext* /*context*/) {
    const grpc::Slice answer(serving_ ? kServing : kNotServing);
    return FinishWithoutReading(grpc::Status::OK, grpc::ByteBuffer(&answer, 1));
  });
}

void GuardStockServices(grpc::ServerBuilder& builder, const Access& access, UnreadHealth& health) {
  builder.SetOption(std::make_unique<grpc::HealthCheckServiceServerBuilderOption>(nullptr));
  builder.RegisterService(&health);
  std::vector<std::unique_ptr<ServerInterceptorFactoryInterface>> guards;
  guards.push_back(std::make_unique<ReflectionGuard>(access));
  builder.experimental().SetInterceptorCreators(std::move(guards));
}

}  // namespace lossd::server
