#ifndef LOSSD_CLIENT_CALLS_BATCH_H_
#define LOSSD_CLIENT_CALLS_BATCH_H_

#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/client/calls/call.h"
#include "lossd/client/request.h"
#include "lossd/client/tensors/row_selection.h"
#include "lossd/kernels/api/batch.h"
#include "lossd/v1/compute.pb.h"

namespace lossd::client::internal {

// A request's small inputs, checked, copied, and cut down to the rows that are not ignored.
class Batch {
 public:
  // INVALID_ARGUMENT for whatever would make the client read or write out of bounds, and for what
  // the server could only report in terms of packed rows. The rest is the server's to check.
  static absl::StatusOr<Batch> Pack(const Request& request);

  // The call for the request that was packed. It points into this batch and the request's views.
  // Its contribution and await_backward are left for the caller to set.
  Call ToCall(const Request& request) const;

  // Puts per-row series back among the caller's rows.
  absl::StatusOr<Result> Unpack(const Reply& reply) const;

  // From one scale for each of the caller's rows to one for each that is sent.
  absl::StatusOr<std::vector<float>> PackRowScales(const TensorView& row_scales) const;

  // Multiplies each row's term by its packed scale, through the weights.
  void ScaleRows(std::span<const float> scales);

 private:
  absl::Status CopyInputs(const Request& request);
  absl::Status DropIgnoredRows(const Request& request);
  absl::Status AddTeacherStates(const Request& request);

  RowSelection live_;
  kernels::Batch small_;
  std::optional<v1::TeacherStates> teacher_states_;
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_CALLS_BATCH_H_
