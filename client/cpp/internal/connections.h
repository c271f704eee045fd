#ifndef LOSSD_CLIENT_INTERNAL_CONNECTIONS_H_
#define LOSSD_CLIENT_INTERNAL_CONNECTIONS_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/base/call_once.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lossd/client/options.h"

namespace grpc {
class Channel;
class ClientContext;
class Status;
}  // namespace grpc

namespace lossd::client::internal {

// The most streams that a call can have: its own and 15 lanes.
inline constexpr int kMaxConnections = 16;

// A pool of connections to one server, opened on first use. Thread-safe.
class Connections {
 public:
  explicit Connections(Options options);

  // Begins an operation, and returns its deadline. Blocks until the server has been reached for
  // the first time: UNAVAILABLE if it cannot be, FAILED_PRECONDITION in a forked child.
  absl::StatusOr<absl::Time> Begin(std::optional<absl::Duration> timeout = std::nullopt);

  // How many streams it pays to move that many bytes over.
  int StreamsFor(int64_t bytes) const;

  // The next `count` connections in turn, all different. Only after Begin has succeeded.
  std::vector<std::shared_ptr<grpc::Channel>> Take(int count);

  // Every RPC's context comes from here.
  std::unique_ptr<grpc::ClientContext> NewContext(absl::Time deadline) const;

 private:
  const Options options_;
  absl::once_flag opened_;
  std::vector<std::shared_ptr<grpc::Channel>> channels_;
  std::atomic<bool> reached_ = false;
  std::atomic<uint64_t> next_ = 0;
};

// The status of an RPC that has ended, with the kRetryAfter trailer as a payload.
absl::Status ToStatus(const grpc::Status& status, const grpc::ClientContext& context);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_INTERNAL_CONNECTIONS_H_
