#include "lossd/client/calls/step_sum.h"

#include <random>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lossd/client/calls/request_checks.h"
#include "lossd/client/calls/send.h"
#include "lossd/client/heads/transfers.h"
#include "lossd/client/transport/fork.h"
#include "lossd/client/transport/holds.h"
#include "lossd/client/transport/retry.h"
#include "lossd/client/transport/rpc.h"

namespace lossd::client::internal {
namespace {

// A sum that cannot be dropped after its read expires by itself, so a step need not wait long.
constexpr absl::Duration kDropPatience = absl::Seconds(5);

// From the system, since a generator's state would be shared by processes forked from one parent.
std::string RandomId() {
  std::random_device random;
  return absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(), random());
}

std::shared_ptr<const void> HoldSums(Connections& connections, const std::string& series) {
  v1::HoldRequest sums;
  sums.add_accumulators(series);
  return connections.holds().Add(std::move(sums));
}

absl::Status LostIfMissing(const absl::Status& status) {
  if (!IsMissing(status)) return status;
  return absl::DataLossError(absl::StrCat("this step's gradient is lost: ", status.message()));
}

}  // namespace

StepSum::StepSum(std::shared_ptr<Connections> connections, std::string_view name)
    : connections_(std::move(connections)), name_(name.empty() ? RandomId() : std::string(name)) {}

v1::Contribution StepSum::NewContribution() {
  v1::Contribution contribution;
  contribution.set_id(RandomId());
  absl::MutexLock lock(mu_);
  contribution.set_accumulator(NameOf(step_));
  if (hold_ == nullptr) hold_ = HoldSums(*connections_, name_);
  return contribution;
}

bool StepSum::CanKeep(int64_t bytes) {
  absl::MutexLock lock(mu_);
  return step_.why_not_kept.empty() &&
         bytes <= connections_->options().replay_bytes - step_.kept_bytes;
}

void StepSum::Enter() {
  absl::MutexLock lock(mu_, absl::Condition(this, &StepSum::IsNotReading));
  ++running_;
  ++step_.contributions;
}

void StepSum::Leave(const absl::Status& status, const v1::HeadSpec& head,
                    std::shared_ptr<const Call> again) {
  absl::MutexLock lock(mu_);
  --running_;
  // A call that broke off stays counted: the read then succeeds only if it did arrive.
  if (absl::IsInvalidArgument(status) || absl::IsResourceExhausted(status) || IsMissing(status)) {
    --step_.contributions;
    return;
  }
  head_ = head;
  const int64_t most = connections_->options().replay_bytes;
  if (again != nullptr) step_.kept_bytes += again->SnapshotBytes();
  if (!status.ok()) {
    step_.why_not_kept = "one of its calls has failed";
  } else if (step_.why_not_kept.empty() && (again == nullptr || step_.kept_bytes > most)) {
    step_.why_not_kept = absl::StrFormat(
        "its rows or a head take more than the %d bytes that the client keeps", most);
  }
  if (step_.why_not_kept.empty()) return step_.kept.push_back(std::move(again));
  step_.kept.clear();
}

int64_t StepSum::contributions() {
  absl::MutexLock lock(mu_);
  return step_.contributions;
}

absl::Status StepSum::Read(const ReadOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections_->Begin());
  ABSL_ASSIGN_OR_RETURN(const Step step, BeginRead(options, /*ends=*/true));
  const std::string name = NameOf(step);
  const int64_t expected = options.expected.value_or(step.contributions);
  absl::Status status = Download(name, expected, options, deadline);
  if (absl::IsDataLoss(status) && expected == step.contributions) {
    status = SendAgainAndDownload(step, name, options, deadline);
  }
  const bool ended = status.ok() || absl::IsDataLoss(status);
  if (ended) Drop(name, deadline.Within(kDropPatience)).IgnoreError();
  absl::MutexLock lock(mu_);
  if (ended) step_ = {step.number + 1};
  reading_ = false;
  return status;
}

absl::Status StepSum::Peek(const ReadOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections_->Begin());
  ABSL_ASSIGN_OR_RETURN(const Step step, BeginRead(options, /*ends=*/false));
  return Download(NameOf(step), options.expected.value_or(step.contributions), options, deadline,
                  /*closes=*/false);
}

absl::Status StepSum::Replay(const ReadOptions& options) {
  if (options.expected) {
    return absl::InvalidArgumentError("a replay has this process's calls, and takes no `expected`");
  }
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections_->Begin());
  ABSL_ASSIGN_OR_RETURN(const Step step, BeginRead(options, /*ends=*/false));
  ABSL_RETURN_IF_ERROR(Drop(NameOf(step), deadline));  // The server may have no room for two.
  const std::string series = RandomId();
  const std::shared_ptr<const void> hold = HoldSums(*connections_, series);
  const std::string name = series + "/0";
  const absl::Status status = SendAgainAndDownload(step, name, options, deadline);
  Drop(name, deadline.Within(kDropPatience)).IgnoreError();
  return status;
}

absl::Status StepSum::Discard() {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  Step ended;
  {
    absl::MutexLock lock(mu_, absl::Condition(this, &StepSum::IsQuiet));
    ended = std::exchange(step_, {step_.number + 1});
  }
  ABSL_ASSIGN_OR_RETURN(const Deadline deadline, connections_->Begin());
  return Drop(NameOf(ended), deadline);
}

absl::Status StepSum::NextStep() {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  absl::MutexLock lock(mu_, absl::Condition(this, &StepSum::IsQuiet));
  step_ = {step_.number + 1};
  return absl::OkStatus();
}

std::string StepSum::NameOf(const Step& step) const {
  return absl::StrCat(name_, "/", step.number);
}

absl::StatusOr<StepSum::Step> StepSum::BeginRead(const ReadOptions& options, bool ends) {
  if (!options.grad_weight && !options.grad_bias) {
    return absl::InvalidArgumentError("a read needs a view for grad_weight or grad_bias");
  }
  absl::MutexLock lock(mu_, absl::Condition(this, &StepSum::IsQuiet));
  if (!head_ || options.expected.value_or(step_.contributions) == 0) {
    return absl::FailedPreconditionError("nothing has been added to the accumulator in this step");
  }
  ABSL_RETURN_IF_ERROR(CheckHeadGradients(*head_, options.grad_weight, options.grad_bias));
  reading_ = ends;
  return step_;
}

absl::Status StepSum::Download(const std::string& name, int64_t expected,
                               const ReadOptions& options, const Deadline& deadline, bool closes) {
  v1::ReadAccumulatorRequest request;
  request.set_name(name);
  request.set_expected_contributions(expected);
  request.set_keep_open(!closes);
  for (const auto* view : {&options.grad_weight, &options.grad_bias}) {
    if (!*view) continue;
    request.set_bias(view == &options.grad_bias);
    ABSL_RETURN_IF_ERROR(LostIfMissing(ReadAccumulator(*connections_, request, **view, deadline)));
  }
  return absl::OkStatus();
}

absl::Status StepSum::SendAgainAndDownload(const Step& step, const std::string& name,
                                           const ReadOptions& options, const Deadline& deadline) {
  if (!step.why_not_kept.empty()) {
    return absl::DataLossError(absl::StrCat(
        "the server has lost this step's gradient, and the step cannot be sent again: ",
        step.why_not_kept));
  }
  absl::Status status = absl::DataLossError("");
  // A call keeps its id, so one that the server still has adds nothing.
  for (Restores restores(*connections_); absl::IsDataLoss(status) && restores.Again();) {
    for (const auto& kept : step.kept) {
      Call call = *kept;
      call.header.mutable_contribution()->set_accumulator(name);
      std::optional<Exchange> unused;
      ABSL_RETURN_IF_ERROR(LostIfMissing(Send(*connections_, call, deadline, unused).status()));
    }
    status = Download(name, step.contributions, options, deadline);
  }
  return status;
}

absl::Status StepSum::Drop(const std::string& name, const Deadline& deadline) {
  v1::DropAccumulatorRequest request;
  request.set_name(name);
  return CallUnary(*connections_, &Stub::DropAccumulator, request, deadline).status();
}

}  // namespace lossd::client::internal
