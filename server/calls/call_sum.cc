#include "lossd/server/calls/call_sum.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/api/checks.h"

namespace lossd::server {
namespace {

absl::Status CheckRowScales(const std::vector<float>& row_scales, const Job& job) {
  ABSL_RETURN_IF_ERROR(kernels::CheckTakesRowScales(job.batch()));
  const int64_t rows = job.shapes().input_rows;
  if (std::ssize(row_scales) == rows) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("row_scales has %d entries, but there are %d rows", row_scales.size(), rows));
}

}  // namespace

CallSum::CallSum(State& state, Tenant& tenant, const CallSpec& spec)
    : state_(state), tenant_(tenant), contribution_(spec.contribution) {
  if (!spec.await_backward) upstream_ = Upstream{};
}

absl::Status CallSum::SetUpstream(Upstream upstream) {
  if (upstream_) {
    return absl::InvalidArgumentError(
        "a backward message is allowed once, and only if the header has await_backward");
  }
  upstream_ = std::move(upstream);
  return absl::OkStatus();
}

absl::Status CallSum::Open(const kernels::HeadGradientSpec& spec, CallMemory& memory) {
  if (contribution_) {
    const std::string& name = contribution_->accumulator;
    const auto open = [&] { return tenant_.accumulators.Open(name, spec); };
    ABSL_ASSIGN_OR_RETURN(target_,
                          state_.WithRoom(tenant_, spec.device_bytes(), /*on_device=*/true, open));
  } else {
    ABSL_ASSIGN_OR_RETURN(target_, memory.AllocateSum(spec));
  }
  stage_ = Stage::kOpen;
  return absl::OkStatus();
}

bool CallSum::CanCommit(const Job& job, int64_t rows_arrived, bool reduced) const {
  const bool weights_known = upstream_ && (job.weights_known_early() || reduced);
  // A sum that others share takes nothing from a call that might yet break off.
  const bool rows_certain = !contribution_ || rows_arrived == job.shapes().input_rows;
  return stage_ == Stage::kOpen && weights_known && rows_certain;
}

absl::Status CallSum::Commit(const Scheduler::JobPtr& job,
                             std::function<void(absl::Status)> settled) {
  if (upstream_->row_scales) ABSL_RETURN_IF_ERROR(CheckRowScales(*upstream_->row_scales, *job));
  stage_ = Stage::kCommitted;
  const auto commit = [&] {
    state_.scheduler.Commit(job, target_, upstream_->scale, std::move(upstream_->row_scales));
  };
  if (contribution_) {
    return tenant_.accumulators.Record(contribution_->accumulator, target_, contribution_->id, [&] {
      stage_ = Stage::kOnRecord;
      commit();
    });
  }
  commit();
  state_.scheduler.Settle(target_, std::move(settled));
  return absl::OkStatus();
}

}  // namespace lossd::server
