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

namespace lossd::client::internal {
namespace {

// A further stream costs a round trip, which less traffic than this does not earn back.
constexpr int64_t kMinStreamBytes = 4 << 20;

std::shared_ptr<grpc::Channel> NewChannel(const Options& options) {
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
  return grpc::CreateCustomChannel(options.address, grpc::InsecureChannelCredentials(), arguments);
}

}  // namespace

Connections::Connections(Options options) : options_(std::move(options)) {}

absl::StatusOr<absl::Time> Connections::Begin(std::optional<absl::Duration> timeout) {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  absl::call_once(opened_, [this] {
    for (int i = 0; i < options_.connections; ++i) channels_.push_back(NewChannel(options_));
  });
  const absl::Time now = absl::Now();
  const absl::Duration allowed = timeout.value_or(options_.timeout);
  if (!reached_) {
    const absl::Duration patience = std::min(allowed, options_.connect_timeout);
    if (!channels_[0]->WaitForConnected(absl::ToChronoTime(now + patience))) {
      return absl::UnavailableError(absl::StrFormat(
          "no lossd server answered at %s within %s; start one with lossd-server, or check the "
          "address",
          options_.address, absl::FormatDuration(patience)));
    }
    reached_ = true;
  }
  return now + allowed;
}

int Connections::StreamsFor(int64_t bytes) const {
  return static_cast<int>(std::clamp<int64_t>(bytes / kMinStreamBytes, 1, options_.connections));
}

std::vector<std::shared_ptr<grpc::Channel>> Connections::Take(int count) {
  const uint64_t first = next_.fetch_add(count);
  std::vector<std::shared_ptr<grpc::Channel>> taken(count);
  for (int i = 0; i < count; ++i) taken[i] = channels_[(first + i) % channels_.size()];
  return taken;
}

std::unique_ptr<grpc::ClientContext> Connections::NewContext(absl::Time deadline) const {
  auto context = std::make_unique<grpc::ClientContext>();
  context->set_deadline(absl::ToChronoTime(deadline));
  return context;
}

absl::Status ToStatus(const grpc::Status& status, const grpc::ClientContext& context) {
  if (status.ok()) return absl::OkStatus();
  absl::Status result(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  for (const auto& [key, value] : context.GetServerTrailingMetadata()) {
    if (std::string_view(key.data(), key.size()) != kRetryAfter) continue;
    result.SetPayload(kRetryAfter, absl::Cord(std::string_view(value.data(), value.size())));
  }
  return result;
}

}  // namespace lossd::client::internal
