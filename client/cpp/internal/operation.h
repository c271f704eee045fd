#ifndef LOSSD_CLIENT_INTERNAL_OPERATION_H_
#define LOSSD_CLIENT_INTERNAL_OPERATION_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lossd/client/internal/batch.h"
#include "lossd/client/internal/call.h"
#include "lossd/client/internal/connections.h"
#include "lossd/client/internal/exchange.h"
#include "lossd/client/request.h"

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

  // Sends the call until it gets through, uploads any head that the server has lost, and waits for
  // any lost teacher to come back. If the call awaits a Backward message, it is left in open_.
  absl::StatusOr<Reply> Send(Call call, absl::Time deadline);
  absl::StatusOr<Result> SendWhole(const Request& request);

  absl::Status SendUpstream(double scale, const std::optional<std::vector<float>>& row_scales);
  void Leave(const absl::Status& status);

  const std::shared_ptr<Connections> connections_;
  const Request request_;
  Batch batch_;
  v1::Contribution contribution_;
  Call call_;
  std::optional<Exchange> open_;  // Last, since it uses the others.
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_INTERNAL_OPERATION_H_
