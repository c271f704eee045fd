#include "lossd/server/rpc/service.h"

#include <optional>
#include <string>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "lossd/server/rpc/handlers/handler.h"
#include "lossd/server/rpc/handlers/unary.h"
#include "lossd/server/rpc/stock_services.h"

namespace lossd::server {
namespace {

template <typename Request, typename Response>
class Unary final : public Handler<Request, Response> {
  using Base = Handler<Request, Response>;

 public:
  explicit Unary(HandlerContext context) : context_(std::move(context)) {}

  static std::unique_ptr<Base> New(HandlerContext context) {
    return std::make_unique<Unary>(std::move(context));
  }

  absl::Status OnMessage(Request request) override {
    return Answer(context_.state, context_.tenant, request, response_);
  }

  absl::StatusOr<typename Base::Move> Poll() override {
    return typename Base::Move{.send = std::move(response_), .done = true};
  }

 private:
  HandlerContext context_;
  Response response_;
};

// A handler of messages as a handler of their bytes.
template <typename Typed>
class OnBytes final : public RawHandler {
 public:
  OnBytes(std::unique_ptr<Typed> typed, Parser& parser)
      : typed_(std::move(typed)), parser_(parser) {}

  absl::Status OnMessage(grpc::ByteBuffer bytes) override {
    Reservation memory;  // It outlasts the request.
    typename Typed::Request request;
    ABSL_ASSIGN_OR_RETURN(memory, parser_.Parse(bytes, request));
    return typed_->OnMessage(std::move(request));
  }

  absl::StatusOr<Move> Poll() override {
    ABSL_ASSIGN_OR_RETURN(typename Typed::Move move, typed_->Poll());
    return Move{.send = move.send ? std::optional(Serialize(*move.send)) : std::nullopt,
                .done = move.done,
                .held = std::move(move.held)};
  }

  bool CanRead() const override { return typed_->CanRead(); }
  absl::Status OnInputEnd() override { return typed_->OnInputEnd(); }
  absl::Status status() const override { return typed_->status(); }
  std::optional<absl::Time> client_deadline() const override { return typed_->client_deadline(); }
  void OnEnd(const absl::Status& status) override { typed_->OnEnd(status); }

 private:
  const std::unique_ptr<Typed> typed_;
  Parser& parser_;
};

}  // namespace

template <typename Handler>
void LossService::HeadRoute(std::string_view name,
                            std::unique_ptr<Handler> (*make)(HandlerContext)) {
  const google::protobuf::MethodDescriptor* method =
      v1::GetServerInfoRequest::descriptor()->file()->service(0)->FindMethodByName(name);
  CHECK(method != nullptr && method->input_type() == Handler::Request::descriptor() &&
        method->output_type() == Handler::Response::descriptor());
  const auto start = [this, method, make](grpc::CallbackServerContext* context) {
    const std::string authorization = Authorization(*context);
    const absl::StatusOr<TenantsFile::Holder> holder = state_.access.Authenticate(authorization);
    if (!holder.ok()) {
      metrics_.CountUnauthenticated();
      return FinishWithoutReading(
          {grpc::StatusCode::UNAUTHENTICATED, std::string(holder.status().message())});
    }
    const auto make_handler = [this, make, holder = *holder](std::function<void()> wake) {
      Tenant& tenant = state_.GetTenant(holder.tenant, holder.quota_bytes);
      return std::make_unique<OnBytes<Handler>>(make({state_, tenant, metrics_, std::move(wake)}),
                                                parser_);
    };
    const auto still_allowed = [this, authorization] {
      return state_.access.Authenticate(authorization).status();
    };
    const bool streams = method->client_streaming() || method->server_streaming();
    return (streams ? streams_ : unary_)
        .Start(*context, {method->client_streaming(), make_handler, still_allowed});
  };
  Add(absl::StrCat("/", kServiceName, "/", name), start);
}

LossService::LossService(State& state, Metrics& metrics, int64_t parsing_bytes)
    : state_(state), metrics_(metrics), parser_(parsing_bytes), streams_(state), unary_(state) {
  HeadRoute("Compute", NewComputeHandler);
  HeadRoute("ComputeDistribution", NewDistributionHandler);
  HeadRoute("Teach", NewTeachHandler);
  HeadRoute("PutHead", NewPutHeadHandler);
  HeadRoute("Hold", NewHoldHandler);
  HeadRoute("ReadAccumulator", NewReadAccumulatorHandler);
  HeadRoute("ReadTeacherHead", NewReadTeacherHeadHandler);
  HeadRoute("ReadTeacherStates", NewReadTeacherStatesHandler);
#define LOSSD_UNARY(Rpc) HeadRoute(#Rpc, Unary<v1::Rpc##Request, v1::Rpc##Response>::New);
  LOSSD_UNARY(ClaimHead)
  LOSSD_UNARY(ListHeads)
  LOSSD_UNARY(DropHead)
  LOSSD_UNARY(DropAccumulator)
  LOSSD_UNARY(Prefetch)
  LOSSD_UNARY(ListTeachers)
  LOSSD_UNARY(DropTeacher)
  LOSSD_UNARY(GetServerInfo)
#undef LOSSD_UNARY
}

void LossService::Tick() {
  streams_.Tick();
  unary_.Tick();
  metrics_.SetOpenStreams(streams_.size());
}

}  // namespace lossd::server
