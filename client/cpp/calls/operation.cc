#include "lossd/client/calls/operation.h"

#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "lossd/client/calls/send.h"
#include "lossd/client/calls/step_sum.h"
#include "lossd/client/transport/fork.h"
#include "lossd/client/transport/retry.h"
#include "lossd/kernels/api/protocol.h"

namespace lossd::client::internal {

absl::StatusOr<std::shared_ptr<Operation>> Operation::Create(
    std::shared_ptr<Connections> connections, const Request& request) {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  ABSL_ASSIGN_OR_RETURN(Batch batch, Batch::Pack(request));
  return std::shared_ptr<Operation>(
      new Operation(std::move(connections), request, std::move(batch)), DeleteUnlessForked());
}

Operation::Operation(std::shared_ptr<Connections> connections, Request request, Batch batch)
    : connections_(std::move(connections)),
      request_(std::move(request)),
      batch_(std::move(batch)) {}

void Operation::Enter() {
  if (!request_.accumulator) return;
  request_.accumulator->sum_->Enter();
  v1::Contribution current = request_.accumulator->sum_->NewContribution();
  if (current.accumulator() == contribution_.accumulator()) return;
  // Any forward pass was made in an earlier step, and named that step's sum.
  open_.reset();
  contribution_ = std::move(current);
}

absl::StatusOr<Result> Operation::Compute() {
  SnapshotRows();
  const absl::StatusOr<Deadline> deadline = connections_->Begin(request_.timeout);
  absl::StatusOr<Result> result = deadline.ok() ? Run(request_, *deadline) : deadline.status();
  Leave(result.status(), WithoutGradInput());
  return result;
}

absl::StatusOr<Result> Operation::Forward() {
  if (request_.upstream_scale) {
    return absl::InvalidArgumentError("pass the upstream scale to the backward pass");
  }
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections_->Begin(request_.timeout));
  if (WantsHeadGradient()) {
    if (request_.accumulator) contribution_ = request_.accumulator->sum_->NewContribution();
    SnapshotRows();
    absl::StatusOr<Result> result = Run(request_, deadline, /*await_backward=*/true);
    const absl::Status& status = result.status();
    const bool refused = absl::IsResourceExhausted(status) && !status.GetPayload(kRetryAfterMs);
    const bool expired = absl::IsDeadlineExceeded(status) && absl::Now() < deadline.time;
    if (!refused && !expired) return result;
  }
  Request forward_only = request_;
  forward_only.grad_weight.reset();
  forward_only.grad_bias.reset();
  forward_only.accumulator.reset();
  return Run(forward_only, deadline);
}

absl::Status Operation::Backward(double scale,
                                 const std::optional<std::vector<float>>& packed_row_scales) {
  if (!WantsHeadGradient()) return absl::OkStatus();
  Enter();
  absl::Status status = absl::AbortedError("the call is not open");
  if (open_) {
    v1::Backward backward;
    backward.set_scale(scale);
    if (const auto& rows = packed_row_scales) {
      backward.set_row_scales(std::string_view(reinterpret_cast<const char*>(rows->data()),
                                               rows->size() * sizeof(float)));
    }
    status = open_->Backward(backward);
    open_.reset();
  }
  Request again = WithoutGradInput();
  again.upstream_scale = scale;
  if (packed_row_scales) batch_.ScaleRows(*packed_row_scales);
  if (!status.ok() && !absl::IsInvalidArgument(status)) {
    // The contribution keeps its id, so it counts once even if the open call did get through.
    const absl::StatusOr<Deadline> deadline = connections_->Begin(again.timeout);
    status = deadline.ok() ? Run(again, *deadline).status() : deadline.status();
  }
  Leave(status, again);
  return status;
}

bool Operation::WantsHeadGradient() const {
  return request_.accumulator || request_.grad_weight || request_.grad_bias;
}

Call Operation::MakeCall(const Request& request) const {
  Call call = batch_.ToCall(request);
  for (const std::optional<Head>& head : {request.head, request.teacher_head}) {
    if (head) call.heads.push_back(head->source_);
  }
  if (request.accumulator) {
    *call.header.mutable_contribution() = contribution_;
    if (request.accumulate_weight) call.header.add_outputs()->set_output(v1::OUTPUT_GRAD_WEIGHT);
    if (request.accumulate_bias && request.head->spec().has_bias()) {
      call.header.add_outputs()->set_output(v1::OUTPUT_GRAD_BIAS);
    }
  }
  return call;
}

absl::StatusOr<Result> Operation::Run(const Request& request, const Deadline& deadline,
                                      bool await_backward) {
  call_ = MakeCall(request);
  call_.header.set_await_backward(await_backward);
  ABSL_ASSIGN_OR_RETURN(const Reply reply, Send(*connections_, call_, deadline, open_));
  return batch_.Unpack(reply);
}

Request Operation::WithoutGradInput() const {
  Request request = request_;
  request.grad_input.reset();
  return request;
}

void Operation::SnapshotRows() {
  if (!request_.accumulator) return;
  const Call call = batch_.ToCall(request_);
  if (!request_.accumulator->sum_->CanKeep(call.SnapshotBytes())) return;
  for (const v1::Input input : {v1::INPUT_HIDDEN, v1::INPUT_TEACHER_HIDDEN}) {
    if (!call.inputs.contains(input)) continue;
    const PackedRows& rows = call.inputs.at(input);
    const auto when = rows.IsSnapshot() ? std::launch::deferred : std::launch::async;
    snapshots_[input] = std::async(when, &PackedRows::Snapshot, rows);
  }
}

void Operation::Leave(const absl::Status& status, const Request& request) {
  if (!request.accumulator) return;
  auto snapshots = std::exchange(snapshots_, {});
  auto again = std::make_shared<Call>(MakeCall(request));
  bool whole = status.ok() && !snapshots.empty();
  for (const auto& head : again->heads) {
    whole = whole && head->Keep(connections_->options().replay_bytes);
  }
  for (auto& [input, rows] : again->inputs) {
    if (!whole) break;
    const auto begun = snapshots.find(input);
    absl::StatusOr<PackedRows> kept =
        begun != snapshots.end() ? begun->second.get() : rows.Snapshot();
    whole = kept.ok();
    if (whole) rows = *std::move(kept);
  }
  request.accumulator->sum_->Leave(status, request.head->spec(),
                                   whole ? std::move(again) : nullptr);
}

}  // namespace lossd::client::internal
