#include "lossd/client/internal/connections.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/channel_arguments.h"
#include "lossd/client/internal/fork.h"
#include "lossd/client/internal/retry.h"
#include "lossd/v1/service.grpc.pb.h"

namespace lossd::client::internal {
namespace {

// A further stream costs a round trip, which less traffic than this does not earn back.
constexpr int64_t kMinStreamBytes = 4 << 20;

std::shared_ptr<grpc::Channel> NewChannel(const Options& options,
                                          const ReplicaMap::value_type& replica,
                                          const Certificates& certificates) {
  grpc::ChannelArguments arguments;
  // Without this, channels with equal arguments share one connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, int{options.use_proxy});
  // gRPC can replay only the first 256 KiB of a call, so retries are ours.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1'000);
  const auto& [server, named] = replica;
  if (!options.credentials.server_name.empty()) {
    arguments.SetSslTargetNameOverride(options.credentials.server_name);
  } else if (named != server) {
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, named);
    arguments.SetSslTargetNameOverride(named.substr(0, named.rfind(':')));
  }
  const auto& [ca, key, cert] = certificates;
  const auto security = *options.credentials.tls ? grpc::SslCredentials({ca, key, cert})
                                                 : grpc::InsecureChannelCredentials();
  return grpc::CreateCustomChannel(server, security, arguments);
}

}  // namespace

Connections::Connections(Options options) : options_(std::move(options)) {}

absl::StatusOr<absl::Time> Connections::Begin(std::optional<absl::Duration> timeout) {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  const absl::Time now = absl::Now();
  const absl::Duration allowed = timeout.value_or(options_.timeout);
  if (!reached_) ABSL_RETURN_IF_ERROR(Reach(std::min(allowed, options_.connect_timeout)));
  return now + allowed;
}

absl::StatusOr<std::string> Connections::Server() {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  if (!reached_) ABSL_RETURN_IF_ERROR(Refresh());
  absl::MutexLock lock(mu_);
  return server_;
}

absl::Status Connections::Retry(absl::Time deadline, absl::FunctionRef<absl::Status()> attempt) {
  return internal::Retry(deadline, [&] {
    const absl::Status status = attempt();
    if (absl::IsUnavailable(status)) Refresh().IgnoreError();
    return status;
  });
}

absl::Status Connections::Refresh() {
  ABSL_ASSIGN_OR_RETURN(const ReplicaMap found, Resolve(options_));
  ABSL_ASSIGN_OR_RETURN(const auto picked, Pick(found, options_));
  ABSL_ASSIGN_OR_RETURN(Certificates certificates, ReadCertificates(options_.credentials));
  ABSL_ASSIGN_OR_RETURN(std::string token, ReadToken(options_.credentials));
  absl::MutexLock lock(mu_);
  token_ = std::move(token);
  const auto current = found.find(server_);
  if (current != found.end() && certificates == certificates_) return absl::OkStatus();
  const ReplicaMap::value_type& replica = current == found.end() ? picked : *current;
  server_ = replica.first;
  certificates_ = std::move(certificates);
  channels_.resize(options_.connections);
  for (auto& channel : channels_) channel = NewChannel(options_, replica, certificates_);
  return absl::OkStatus();
}

absl::Status Connections::Reach(absl::Duration patience) {
  const absl::Time give_up = absl::Now() + patience;
  ABSL_RETURN_IF_ERROR(internal::Retry(give_up, [this] { return Refresh(); }));
  const auto channel = Take(1)[0];
  if (channel->WaitForConnected(absl::ToChronoTime(give_up))) {
    reached_ = true;
    return absl::OkStatus();
  }
  // A channel tells why it has failed only to an RPC, and does so at once.
  v1::GetServerInfoResponse unused;
  const auto context = NewContext(absl::Now() + absl::Milliseconds(100));
  const std::string why =
      v1::LossService::Stub(channel).GetServerInfo(context.get(), {}, &unused).error_message();
  return absl::UnavailableError(absl::StrFormat("no lossd server answered at %s within %s; %s (%s)",
                                                options_.address, absl::FormatDuration(patience),
                                                ConnectionAdvice(options_.credentials, why), why));
}

int Connections::StreamsFor(int64_t bytes) const {
  return static_cast<int>(std::clamp<int64_t>(bytes / kMinStreamBytes, 1, options_.connections));
}

std::vector<std::shared_ptr<grpc::Channel>> Connections::Take(int count) {
  const uint64_t first = next_.fetch_add(count);
  std::vector<std::shared_ptr<grpc::Channel>> taken(count);
  absl::MutexLock lock(mu_);
  for (int i = 0; i < count; ++i) taken[i] = channels_[(first + i) % channels_.size()];
  return taken;
}

std::unique_ptr<grpc::ClientContext> Connections::NewContext(absl::Time deadline) {
  auto context = std::make_unique<grpc::ClientContext>();
  context->set_deadline(absl::ToChronoTime(deadline));
  const absl::StatusOr<std::string> token = ReadToken(options_.credentials);
  absl::MutexLock lock(mu_);
  if (token.ok()) token_ = *token;  // Otherwise the file is being rewritten.
  if (!token_.empty()) context->AddMetadata("authorization", "Bearer " + token_);
  return context;
}

absl::Status ToStatus(const grpc::Status& status, const grpc::ClientContext& context) {
  if (status.ok()) return absl::OkStatus();
  std::string message = status.error_message();
  if (status.error_code() == grpc::StatusCode::UNAUTHENTICATED) {
    message += "; check $LOSSD_TOKEN or $LOSSD_TOKEN_FILE, or Options::credentials";
  }
  absl::Status result(static_cast<absl::StatusCode>(status.error_code()), message);
  for (const auto& [key, value] : context.GetServerTrailingMetadata()) {
    if (std::string_view(key.data(), key.size()) != kRetryAfter) continue;
    result.SetPayload(kRetryAfter, absl::Cord(std::string_view(value.data(), value.size())));
  }
  return result;
}

}  // namespace lossd::client::internal
