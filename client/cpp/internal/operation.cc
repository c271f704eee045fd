#include "lossd/client/internal/operation.h"

#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "lossd/client/internal/fork.h"
#include "lossd/client/internal/head_source.h"
#include "lossd/client/internal/ledger.h"
#include "lossd/client/internal/retry.h"
#include "lossd/client/internal/rpc.h"

namespace lossd::client::internal {
namespace {

// More than one, since a head can be lost again at once.
constexpr int kMaxRestores = 3;

}  // namespace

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
  request_.accumulator->ledger_->Enter();
  v1::Contribution current = request_.accumulator->ledger_->NewContribution();
  if (current.accumulator() == contribution_.accumulator()) return;
  // Any forward pass was made in an earlier step, and named that step's sum.
  open_.reset();
  contribution_ = std::move(current);
}

void Operation::Leave(const absl::Status& status) {
  if (!request_.accumulator) return;
  request_.accumulator->ledger_->Leave(status, request_.head->spec().weight());
}

absl::StatusOr<Result> Operation::Compute() {
  absl::StatusOr<Result> result = SendWhole(request_);
  Leave(result.status());
  return result;
}

absl::StatusOr<Result> Operation::Forward() {
  if (request_.upstream_scale) {
    return absl::InvalidArgumentError("pass the upstream scale to Backward, not to Forward");
  }
  ABSL_ASSIGN_OR_RETURN(const absl::Time deadline, connections_->Begin(request_.timeout));
  if (WantsHeadGradient()) {
    if (request_.accumulator) contribution_ = request_.accumulator->ledger_->NewContribution();
    Call call = MakeCall(request_);
    call.header.set_await_backward(true);
    const absl::StatusOr<Reply> reply = Send(std::move(call), deadline);
    if (reply.ok()) return batch_.Unpack(*reply);
    const absl::Status& status = reply.status();
    const bool refused = absl::IsResourceExhausted(status) && !status.GetPayload(kRetryAfter);
    const bool expired = absl::IsDeadlineExceeded(status) && absl::Now() < deadline;
    if (!refused && !expired) return status;
  }
  Request forward_only = request_;
  forward_only.grad_weight.reset();
  forward_only.grad_bias.reset();
  forward_only.accumulator.reset();
  ABSL_ASSIGN_OR_RETURN(const Reply reply, Send(MakeCall(forward_only), deadline));
  return batch_.Unpack(reply);
}

absl::Status Operation::Backward(double scale,
                                 const std::optional<std::vector<float>>& packed_row_scales) {
  if (!WantsHeadGradient()) return absl::OkStatus();
  Enter();
  const absl::Status status = SendUpstream(scale, packed_row_scales);
  Leave(status);
  return status;
}

absl::Status Operation::SendUpstream(double scale,
                                     const std::optional<std::vector<float>>& row_scales) {
  if (open_) {
    v1::Backward backward;
    backward.set_scale(scale);
    if (row_scales) {
      backward.set_row_scales(std::string_view(reinterpret_cast<const char*>(row_scales->data()),
                                               row_scales->size() * sizeof(float)));
    }
    const absl::Status status = open_->Backward(backward);
    open_.reset();
    if (status.ok() || absl::IsInvalidArgument(status)) return status;
  }
  // The contribution keeps its id, so it counts once even if the open call did get through.
  Request again = request_;
  again.grad_input.reset();
  again.upstream_scale = scale;
  if (row_scales) batch_.ScaleRows(*row_scales);
  return SendWhole(again).status();
}

bool Operation::WantsHeadGradient() const {
  return request_.accumulator || request_.grad_weight || request_.grad_bias;
}

Call Operation::MakeCall(const Request& request) const {
  Call call = batch_.ToCall(request);
  if (request.accumulator) {
    *call.header.mutable_contribution() = contribution_;
    call.header.add_outputs()->set_output(v1::OUTPUT_GRAD_WEIGHT);
    if (request.head->spec().has_bias()) {
      call.header.add_outputs()->set_output(v1::OUTPUT_GRAD_BIAS);
    }
  }
  return call;
}

absl::StatusOr<Result> Operation::SendWhole(const Request& request) {
  ABSL_ASSIGN_OR_RETURN(const absl::Time deadline, connections_->Begin(request.timeout));
  ABSL_ASSIGN_OR_RETURN(const Reply reply, Send(MakeCall(request), deadline));
  return batch_.Unpack(reply);
}

absl::StatusOr<Reply> Operation::Send(Call call, absl::Time deadline) {
  call_ = std::move(call);
  absl::StatusOr<Reply> reply;
  const auto attempt = [&] {
    reply = open_.emplace(*connections_, call_, deadline).Forward();
    if (!reply.ok() || !call_.header.await_backward()) open_.reset();
    return reply.status();
  };
  absl::Status status = connections_->Retry(deadline, attempt);
  for (int restores = 0; IsMissing(status) && restores < kMaxRestores; ++restores) {
    bool uploaded = false;
    for (const std::optional<Head>& head : {request_.head, request_.teacher_head}) {
      if (!head) continue;
      ABSL_ASSIGN_OR_RETURN(const bool was_missing,
                            head->source_->Restore(*connections_, deadline));
      uploaded |= was_missing;
    }
    const auto& teachers = call_.header.teacher_states().tokens().teachers();
    for (const v1::TeacherRef& teacher : teachers) {
      ABSL_RETURN_IF_ERROR(FindTeacher(*connections_, teacher, deadline, deadline).status());
    }
    // If the heads are all there, another caller may just have restored them. Twice over, the
    // failure is about something else.
    if (!uploaded && teachers.empty() && restores > 0) break;
    status = connections_->Retry(deadline, attempt);
  }
  ABSL_RETURN_IF_ERROR(status);
  return reply;
}

}  // namespace lossd::client::internal
