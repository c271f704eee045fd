#include "lossd/client/transport/connections.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "grpcpp/channel.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/channel_arguments.h"
#include "lossd/client/stop.h"
#include "lossd/client/transport/fork.h"
#include "lossd/client/transport/holds.h"
#include "lossd/client/transport/retry.h"
#include "lossd/client/transport/rpc.h"

namespace lossd::client::internal {
namespace {

// A further stream costs a round trip, which less traffic than this does not earn back.
constexpr int64_t kMinStreamBytes = 4 << 20;

// An attempt to connect gets this long, however short the connect_timeout.
constexpr absl::Duration kMinHandshake = absl::Seconds(2);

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

absl::Status CheckTokenIsSafe(const ReplicaMap& replicas, const Options& options) {
  if (*options.credentials.tls || *options.credentials.encrypted_link) return absl::OkStatus();
  for (const auto& [server, named] : replicas) {
    if (IsLocal(server, options)) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "the token would travel to %s in the clear; turn on TLS with ca_file ($LOSSD_CA_FILE) or, "
        "if something else encrypts the link, set encrypted_link ($LOSSD_ENCRYPTED_LINK=1)",
        named));
  }
  return absl::OkStatus();
}

}  // namespace

Connections::Connections(Options options)
    : options_(std::move(options)), holds_(std::make_shared<Holds>(*this)) {}

void Connections::Close() {
  if (IsForkedChild()) return;
  closing_.request_stop();
  holds_->Close();
  absl::MutexLock lock(mu_);
  // An operation that is ending may still take one. This kind connects to nothing.
  for (auto& channel : channels_) channel = grpc::CreateChannel(server_, nullptr);
}

Deadline Connections::Unlimited() const {
  return {.caller = StopScope::Current(), .client = closing_.get_token()};
}

absl::StatusOr<Deadline> Connections::Begin(std::optional<absl::Duration> timeout) {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  if (closing_.stop_requested()) return absl::FailedPreconditionError("the client is closed");
  const Deadline deadline = Unlimited().Within(timeout.value_or(options_.timeout));
  if (!reached_) ABSL_RETURN_IF_ERROR(Reach(deadline));
  return deadline;
}

absl::StatusOr<std::string> Connections::Server() {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  if (!reached_) ABSL_RETURN_IF_ERROR(Refresh());
  absl::MutexLock lock(mu_);
  return server_;
}

absl::Status Connections::Retry(const Deadline& deadline,
                                absl::FunctionRef<absl::Status()> attempt) {
  const absl::Status last = internal::Retry(deadline, [&] {
    const absl::Status status = attempt();
    if (!absl::IsUnavailable(status) || deadline.stopped()) return status;
    ++outages_;
    Refresh().IgnoreError();
    return status;
  });
  if (!LeastWait(last) || deadline.stopped()) return last;
  const std::string gave_up = absl::StrCat("; ", deadline.GaveUpOn(Name()));
  if (last.message().ends_with(gave_up)) return last;  // An inner retry has said it all.
  return Appended(absl::IsUnavailable(last) ? NoAnswer(last.message()) : last, gave_up);
}

std::string Connections::Name() {
  absl::MutexLock lock(mu_);
  if (server_.empty() || server_ == options_.address) return options_.address;
  return absl::StrFormat("%s (of %s)", server_, options_.address);
}

absl::Status Connections::Refresh() {
  ABSL_ASSIGN_OR_RETURN(const ReplicaMap found, Resolve(options_));
  ABSL_ASSIGN_OR_RETURN(const auto picked, Pick(found, options_));
  ABSL_ASSIGN_OR_RETURN(Certificates certificates, ReadCertificates(options_.credentials));
  ABSL_ASSIGN_OR_RETURN(std::string token, ReadToken(options_.credentials));
  if (!token.empty()) ABSL_RETURN_IF_ERROR(CheckTokenIsSafe(found, options_));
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

absl::Status Connections::Reach(const Deadline& deadline) {
  std::string why;
  const Deadline patience = deadline.Within(options_.connect_timeout);
  const absl::Time give_up = std::max(patience.time, deadline.Within(kMinHandshake).time);
  const absl::Status reached = internal::Retry(patience, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(Refresh());
    const auto channel = Take(1)[0];
    grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
    while (state != GRPC_CHANNEL_READY && state != GRPC_CHANNEL_TRANSIENT_FAILURE &&
           channel->WaitForStateChange(state, absl::ToChronoTime(give_up))) {
      state = channel->GetState(/*try_to_connect=*/true);
    }
    if (state == GRPC_CHANNEL_READY) return absl::OkStatus();
    // A channel tells why it has failed only to an RPC, and does so at once.
    Rpc rpc(*this, deadline.At(absl::Now() + absl::Milliseconds(100)), channel);
    v1::GetServerInfoResponse unused;
    why = rpc.stub().GetServerInfo(rpc.context(), {}, &unused).error_message();
    return TlsMistake(why) ? absl::DeadlineExceededError(why) : absl::UnavailableError(why);
  });
  if (reached.ok() && !reached_.exchange(true)) {
    // So that no later call waits for a handshake.
    for (const auto& channel : Take(options_.connections))
      channel->GetState(/*try_to_connect=*/true);
  }
  if (absl::IsDeadlineExceeded(reached)) return NoAnswer(why);
  if (absl::IsUnavailable(reached)) {
    return Appended(NoAnswer(why.empty() ? reached.message() : why),
                    absl::StrFormat("; the client gave up after its %s of %v",
                                    patience.time < deadline.time ? "connect_timeout" : "timeout",
                                    patience.limit));
  }
  return reached;
}

absl::Status Connections::NoAnswer(std::string_view why) const {
  return absl::UnavailableError(absl::StrFormat("no lossd server answers at %s; %s (%s)",
                                                options_.address,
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

std::string Connections::Token() {
  const absl::StatusOr<std::string> token = ReadToken(options_.credentials);
  absl::MutexLock lock(mu_);
  if (token.ok()) token_ = *token;  // Otherwise the file is being rewritten.
  return token_;
}

}  // namespace lossd::client::internal
