#ifndef LOSSD_CLIENT_CALLS_EXCHANGE_H_
#define LOSSD_CLIENT_CALLS_EXCHANGE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "lossd/client/calls/call.h"
#include "lossd/client/tensors/packed_rows.h"
#include "lossd/client/transport/connections.h"
#include "lossd/v1/compute.pb.h"

namespace lossd::client::internal {

// One attempt at a Compute call: its own stream and its lanes, which send and receive at once on
// gRPC's threads. One thread at a time may use it.
class Exchange {
 public:
  // Starts the call. `connections` and `call` must outlive the exchange, and `call` not change.
  Exchange(Connections& connections, const Call& call, const Deadline& deadline);

  // Cancels what still runs, and blocks until gRPC has let go of the call's memory.
  ~Exchange();

  // Blocks until the call has ended or, if it awaits a Backward message, until the summary and
  // grad_input are complete.
  absl::StatusOr<Reply> Forward() ABSL_LOCKS_EXCLUDED(mu_);

  // Sends the Backward message, and blocks until the call has ended. At most once, after Forward
  // has succeeded.
  absl::Status Backward(const v1::Backward& backward) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  class Stream;

  // From the streams' reactions.
  void Receive(v1::ComputeResponse& response) ABSL_LOCKS_EXCLUDED(mu_);
  void StartLanes(const v1::Accepted& accepted) ABSL_LOCKS_EXCLUDED(mu_);
  void Fail(absl::Status status) ABSL_LOCKS_EXCLUDED(mu_);

  // Lets the call's own stream end, waits for all streams, and checks that nothing is missing.
  absl::Status Finish() ABSL_LOCKS_EXCLUDED(mu_);

  bool HasArrived(v1::Output output) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  bool ForwardIsOver() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  bool AllEnded() const ABSL_SHARED_LOCKS_REQUIRED(mu_) { return running_streams_ == 0; }

  const Call& call_;
  Lender lender_;                                 // Before streams_, which hold its loans.
  std::vector<std::unique_ptr<Stream>> streams_;  // The call's own, and then the lanes.
  bool held_;  // Whether the call's own stream is kept from ending, for Backward to write to.

  absl::Mutex mu_;
  int running_streams_ ABSL_GUARDED_BY(mu_) = 1;
  bool accepted_ ABSL_GUARDED_BY(mu_) = false;
  bool ready_for_backward_ ABSL_GUARDED_BY(mu_) = false;  // The own stream has no write pending.
  bool server_closed_ ABSL_GUARDED_BY(mu_) = false;       // The own stream has no more to read.
  std::map<v1::Output, int64_t> received_bytes_ ABSL_GUARDED_BY(mu_);
  std::vector<v1::Series> series_ ABSL_GUARDED_BY(mu_);
  std::optional<v1::Summary> summary_ ABSL_GUARDED_BY(mu_);
  absl::Status status_ ABSL_GUARDED_BY(mu_);  // The first failure.
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_CALLS_EXCHANGE_H_
