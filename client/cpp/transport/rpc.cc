#include "lossd/client/transport/rpc.h"

#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/channel.h"
#include "lossd/client/transport/retry.h"
#include "lossd/kernels/api/protocol.h"

namespace lossd::client::internal {
namespace {

// gRPC keeps a deadline by a clock of its own, at both ends.
constexpr absl::Duration kClockSlack = absl::Milliseconds(50);

}  // namespace

Rpc::Rpc(Connections& connections, const Deadline& deadline, std::shared_ptr<grpc::Channel> channel)
    : server_(connections.Name()),
      deadline_(deadline),
      stub_(channel != nullptr ? std::move(channel) : connections.Take(1)[0]),
      on_caller_(deadline.caller, [this] { Cancel(); }),
      on_client_(deadline.client, [this] { Cancel(); }) {
  context_.set_deadline(absl::ToChronoTime(deadline.time));
  const std::string token = connections.Token();
  if (!token.empty()) context_.AddMetadata("authorization", "Bearer " + token);
}

absl::Status Rpc::ToStatus(const grpc::Status& status) const {
  if (status.ok()) return absl::OkStatus();
  std::string message = status.error_message();
  if (status.error_code() == grpc::StatusCode::UNAUTHENTICATED) {
    message += "; check $LOSSD_TOKEN or $LOSSD_TOKEN_FILE, or the client's credentials";
  }
  if (status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED) {
    // The server's own timeouts name their flags.
    message = absl::Now() + kClockSlack >= deadline_.time
                  ? deadline_.GaveUpOn(server_)
                  : absl::StrCat("at ", server_, ", ", message);
  }
  absl::Status result(static_cast<absl::StatusCode>(status.error_code()), message);
  for (const auto& [key, value] : context_.GetServerTrailingMetadata()) {
    if (std::string_view(key.data(), key.size()) != kRetryAfterMs) continue;
    result.SetPayload(kRetryAfterMs, absl::Cord(std::string_view(value.data(), value.size())));
  }
  return result;
}

}  // namespace lossd::client::internal
