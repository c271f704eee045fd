#ifndef LOSSD_CLIENT_TRANSPORT_CONNECTIONS_H_
#define LOSSD_CLIENT_TRANSPORT_CONNECTIONS_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "lossd/client/options.h"
#include "lossd/client/transport/credentials.h"
#include "lossd/client/transport/deadline.h"
#include "lossd/client/transport/replicas.h"
#include "lossd/kernels/api/protocol.h"

namespace grpc {
class Channel;
}  // namespace grpc

namespace lossd::client::internal {

// The most streams that a call can have.
inline constexpr int kMaxConnections = 1 + kMaxLanes;

class Holds;

// A pool of connections to one server, opened on first use. Thread-safe.
class Connections {
 public:
  // The credentials must be complete.
  explicit Connections(Options options);

  const Options& options() const { return options_; }

  Holds& holds() const { return *holds_; }

  // Stops every operation's deadline, and lets go of the connections.
  void Close() ABSL_LOCKS_EXCLUDED(mu_);

  // A deadline that ends no sooner than this thread's StopScope, or Close, says.
  Deadline Unlimited() const;

  // Begins an operation, and returns its deadline. Blocks until the server has been reached for
  // the first time: UNAVAILABLE if it cannot be, FAILED_PRECONDITION after Close or a fork.
  absl::StatusOr<Deadline> Begin(std::optional<absl::Duration> timeout = std::nullopt);

  // The replica's HOST:PORT.
  absl::StatusOr<std::string> Server() ABSL_LOCKS_EXCLUDED(mu_);

  // As in retry.h. After a failure to connect, it replaces the connections if the replica has left
  // DNS or the certificates have changed, so each attempt must Take its own.
  absl::Status Retry(const Deadline& deadline, absl::FunctionRef<absl::Status()> attempt);

  // For messages: the replica, with the address if that is spelt otherwise.
  std::string Name() ABSL_LOCKS_EXCLUDED(mu_);

  // How many attempts have found the server gone.
  uint64_t outages() const { return outages_; }

  // How many streams it pays to move that many bytes over.
  int StreamsFor(int64_t bytes) const;

  // The next `count` connections in turn, all different. Only after Begin has succeeded.
  std::vector<std::shared_ptr<grpc::Channel>> Take(int count) ABSL_LOCKS_EXCLUDED(mu_);

  // As it is now. Empty if there is none.
  std::string Token() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  // Resolves the address, reads the credentials, and opens new channels if they call for that.
  absl::Status Refresh() ABSL_LOCKS_EXCLUDED(mu_);

  absl::Status Reach(const Deadline& deadline);

  // An UNAVAILABLE with what to check, given gRPC's words for it.
  absl::Status NoAnswer(std::string_view why) const;

  const Options options_;
  absl::Mutex mu_;
  std::string server_ ABSL_GUARDED_BY(mu_);
  std::string token_ ABSL_GUARDED_BY(mu_);
  Certificates certificates_ ABSL_GUARDED_BY(mu_);
  std::vector<std::shared_ptr<grpc::Channel>> channels_ ABSL_GUARDED_BY(mu_);
  std::stop_source closing_;
  std::atomic<bool> reached_ = false;
  std::atomic<uint64_t> outages_ = 0;
  std::atomic<uint64_t> next_ = 0;
  const std::shared_ptr<Holds> holds_;
};

// Says whether to put back once more what a server has lost: after every restart, and else only a
// few times, since what is lost again and again has another cause.
class Restores {
 public:
  explicit Restores(const Connections& connections)
      : connections_(connections), outages_(connections.outages()) {}

  bool Again() {
    const uint64_t outages = connections_.outages();
    if (std::exchange(outages_, outages) != outages) made_ = 0;
    return made_++ < 3;
  }

 private:
  const Connections& connections_;
  uint64_t outages_;
  int made_ = 0;
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TRANSPORT_CONNECTIONS_H_
