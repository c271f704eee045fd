// gRPC's threads do not survive a fork, so a child that touches gRPC's state would hang.

#ifndef LOSSD_CLIENT_TRANSPORT_FORK_H_
#define LOSSD_CLIENT_TRANSPORT_FORK_H_

#include <sys/types.h>
#include <unistd.h>

#include <atomic>

#include "absl/status/status.h"

namespace lossd::client::internal {

// The process in which a client first used gRPC, or 0.
inline std::atomic<pid_t> grpc_process = 0;

inline bool IsForkedChild() { return grpc_process != 0 && grpc_process != getpid(); }

// Comes before any use of gRPC, and before any lock that a parent's thread might have held.
inline absl::Status CheckNotForked() {
  pid_t none = 0;
  grpc_process.compare_exchange_strong(none, getpid());
  if (!IsForkedChild()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this process was forked from one that had used a lossd client, and gRPC does not survive a "
      "fork; fork before the first call, or start a new program, as Python's \"spawn\" method "
      "does");
}

// Deletes an object that holds gRPC's state, except in a forked child, where it is left alone.
struct DeleteUnlessForked {
  template <typename T>
  void operator()(T* object) const {
    if (!IsForkedChild()) delete object;
  }
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TRANSPORT_FORK_H_
