#include "lossd/client/internal/ledger.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "lossd/client/internal/fork.h"
#include "lossd/client/internal/request_checks.h"
#include "lossd/client/internal/retry.h"
#include "lossd/client/internal/rpc.h"

namespace lossd::client::internal {
namespace {

// A sum that cannot be dropped after its read expires by itself, so a step need not wait long.
constexpr absl::Duration kDropPatience = absl::Seconds(5);

// From the system, since a generator's state would be shared by processes forked from one parent.
std::string RandomId() {
  std::random_device random;
  return absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(), random());
}

}  // namespace

Ledger::Ledger(std::shared_ptr<Connections> connections, std::string_view name)
    : connections_(std::move(connections)), name_(name.empty() ? RandomId() : std::string(name)) {}

v1::Contribution Ledger::NewContribution() {
  v1::Contribution contribution;
  contribution.set_id(RandomId());
  absl::MutexLock lock(mu_);
  contribution.set_accumulator(SumName());
  return contribution;
}

void Ledger::Enter() {
  absl::MutexLock lock(mu_);
  ++running_;
  ++contributions_;
}

void Ledger::Leave(const absl::Status& status, const v1::TensorSpec& weight) {
  absl::MutexLock lock(mu_);
  --running_;
  // A call that broke off stays counted: the read then succeeds only if it did arrive.
  if (absl::IsInvalidArgument(status) || absl::IsResourceExhausted(status) || IsMissing(status)) {
    --contributions_;
  } else {
    weight_ = weight;
  }
}

absl::Status Ledger::Read(const ReadOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  if (!options.grad_weight && !options.grad_bias) {
    return absl::InvalidArgumentError("a read needs a view for grad_weight or grad_bias");
  }
  absl::MutexLock lock(mu_, absl::Condition(this, &Ledger::IsQuiet));
  v1::ReadAccumulatorRequest request;
  request.set_name(SumName());
  request.set_expected_contributions(options.expected.value_or(contributions_));
  if (!weight_ || request.expected_contributions() == 0) {
    return absl::FailedPreconditionError("nothing has been added to the accumulator in this step");
  }
  ABSL_RETURN_IF_ERROR(CheckHeadGradients(*weight_, options.grad_weight, options.grad_bias));

  ABSL_ASSIGN_OR_RETURN(const absl::Time deadline, connections_->Begin());
  absl::Status status;
  if (options.grad_weight) {
    status = ReadAccumulator(*connections_, request, *options.grad_weight, deadline);
  }
  if (status.ok() && options.grad_bias) {
    request.set_bias(true);
    status = ReadAccumulator(*connections_, request, *options.grad_bias, deadline);
  }
  if (!status.ok() && !IsMissing(status)) return status;
  DropAndAdvance(std::min(deadline, absl::Now() + kDropPatience)).IgnoreError();
  if (status.ok()) return status;
  return absl::DataLossError(absl::StrCat("this step's gradient is lost: ", status.message()));
}

absl::Status Ledger::Discard() {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  absl::MutexLock lock(mu_, absl::Condition(this, &Ledger::IsQuiet));
  const absl::StatusOr<absl::Time> deadline = connections_->Begin();
  if (deadline.ok()) return DropAndAdvance(*deadline);
  Advance();
  return deadline.status();
}

absl::Status Ledger::NextStep() {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  absl::MutexLock lock(mu_, absl::Condition(this, &Ledger::IsQuiet));
  Advance();
  return absl::OkStatus();
}

std::string Ledger::SumName() const { return absl::StrCat(name_, "/", step_); }

void Ledger::Advance() {
  ++step_;
  contributions_ = 0;
}

absl::Status Ledger::DropAndAdvance(absl::Time deadline) {
  v1::DropAccumulatorRequest request;
  request.set_name(SumName());
  Advance();
  return DropAccumulator(*connections_, request, deadline).status();
}

}  // namespace lossd::client::internal
