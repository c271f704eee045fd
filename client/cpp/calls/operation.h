#ifndef LOSSD_CLIENT_CALLS_OPERATION_H_
#define LOSSD_CLIENT_CALLS_OPERATION_H_

#include <future>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/client/calls/batch.h"
#include "lossd/client/calls/call.h"
#include "lossd/client/calls/exchange.h"
#include "lossd/client/request.h"
#include "lossd/client/transport/connections.h"

namespace lossd::client::internal {

// A loss from its request to its result, over as many attempts as it takes. Its life is either
// Enter and Compute, or Forward and then perhaps Backward. One thread at a time may use it.
class Operation {
 public:
  // Checks the request and copies its small inputs. Sends nothing.
  static absl::StatusOr<std::shared_ptr<Operation>> Create(std::shared_ptr<Connections> connections,
                                                           const Request& request);

  // Takes a place in the current step of the request's accumulator, if it has one. That step
  // cannot end before Compute has.
  void Enter();
  absl::StatusOr<Result> Compute();

  absl::StatusOr<Result> Forward();
  absl::Status Backward(double scale, const std::optional<std::vector<float>>& packed_row_scales);

  const Batch& batch() const { return batch_; }

 private:
  Operation(std::shared_ptr<Connections> connections, Request request, Batch batch);

  bool WantsHeadGradient() const;

  // The call for a request like this one's, with the contribution if it has an accumulator.
  Call MakeCall(const Request& request) const;

  absl::StatusOr<Result> Run(const Request& request, const Deadline& deadline,
                             bool await_backward = false);

  // A request for the head's gradient alone.
  Request WithoutGradInput() const;

  // Starts to copy the hidden states, if the accumulator will keep them.
  void SnapshotRows();

  // Tells the accumulator how the call did, and gives it a call that would do the same.
  void Leave(const absl::Status& status, const Request& request);

  const std::shared_ptr<Connections> connections_;
  const Request request_;
  Batch batch_;
  v1::Contribution contribution_;
  std::map<v1::Input, std::future<absl::StatusOr<PackedRows>>> snapshots_;
  Call call_;
  std::optional<Exchange> open_;  // Last, since it uses the others.
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_CALLS_OPERATION_H_
