#ifndef LOSSD_CLIENT_INTERNAL_CONNECTIONS_H_
#define LOSSD_CLIENT_INTERNAL_CONNECTIONS_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "lossd/client/internal/credentials.h"
#include "lossd/client/internal/replicas.h"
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
  // The credentials must be complete.
  explicit Connections(Options options);

  // Begins an operation, and returns its deadline. Blocks until the server has been reached for
  // the first time: UNAVAILABLE if it cannot be, FAILED_PRECONDITION in a forked child.
  absl::StatusOr<absl::Time> Begin(std::optional<absl::Duration> timeout = std::nullopt);

  // The replica's HOST:PORT.
  absl::StatusOr<std::string> Server() ABSL_LOCKS_EXCLUDED(mu_);

  // As in retry.h. After a failure to connect, it replaces the connections if the replica has left
  // DNS or the certificates have changed, so each attempt must Take its own.
  absl::Status Retry(absl::Time deadline, absl::FunctionRef<absl::Status()> attempt);

  // How many streams it pays to move that many bytes over.
  int StreamsFor(int64_t bytes) const;

  // The next `count` connections in turn, all different. Only after Begin has succeeded.
  std::vector<std::shared_ptr<grpc::Channel>> Take(int count) ABSL_LOCKS_EXCLUDED(mu_);

  // Every RPC's context comes from here.
  std::unique_ptr<grpc::ClientContext> NewContext(absl::Time deadline) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  // Resolves the address, reads the credentials, and opens new channels if they call for that.
  absl::Status Refresh() ABSL_LOCKS_EXCLUDED(mu_);

  absl::Status Reach(absl::Duration patience);

  const Options options_;
  absl::Mutex mu_;
  std::string server_ ABSL_GUARDED_BY(mu_);
  std::string token_ ABSL_GUARDED_BY(mu_);
  Certificates certificates_ ABSL_GUARDED_BY(mu_);
  std::vector<std::shared_ptr<grpc::Channel>> channels_ ABSL_GUARDED_BY(mu_);
  std::atomic<bool> reached_ = false;
  std::atomic<uint64_t> next_ = 0;
};

// The status of an RPC that has ended, with the kRetryAfter trailer as a payload.
absl::Status ToStatus(const grpc::Status& status, const grpc::ClientContext& context);

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_INTERNAL_CONNECTIONS_H_
