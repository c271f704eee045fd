#ifndef LOSSD_SERVER_CALLS_CALL_SUM_H_
#define LOSSD_SERVER_CALLS_CALL_SUM_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "lossd/server/calls/call_memory.h"
#include "lossd/server/calls/call_spec.h"
#include "lossd/server/scheduling/scheduler.h"
#include "lossd/server/state/state.h"

namespace lossd::server {

// The way of a call's head gradient into a sum, which is an accumulator or the call's own. It moves
// beside the call's stages, since a job may be committed before its first chunk or after its loss.
// Not thread-safe.
//
//   kNone ── Open ──▶ kOpen ── Commit ──┬─▶ kCommitted
//                                       └─▶ kOnRecord
class CallSum {
 public:
  enum class Stage : uint8_t {
    kNone,       // No head gradient is wanted, or the call has not been admitted.
    kOpen,       // It has its target.
    kCommitted,  // To its own sum; or it is a retry, and adds nothing.
    kOnRecord,   // This very job adds to the accumulator, and must finish whatever the call does.
  };

  struct Upstream {
    double scale = 1;
    std::optional<std::vector<float>> row_scales;
  };

  CallSum(State& state, Tenant& tenant, const CallSpec& spec);

  Stage stage() const { return stage_; }
  const Scheduler::Target& target() const { return target_; }

  // From the start, unless the call awaits its backward message.
  bool has_upstream() const { return upstream_.has_value(); }
  absl::Status SetUpstream(Upstream upstream);

  absl::Status Open(const kernels::HeadGradientSpec& spec, CallMemory& memory);

  // Whether the time has come, now that so many of the job's input rows have arrived, and its loss
  // has been `reduced` or not.
  bool CanCommit(const Job& job, int64_t rows_arrived, bool reduced) const;

  // Calls `settled`, if the sum is the call's own, once that is whole.
  absl::Status Commit(const Scheduler::JobPtr& job, std::function<void(absl::Status)> settled);

 private:
  State& state_;
  Tenant& tenant_;
  const std::optional<CallSpec::Contribution> contribution_;
  Stage stage_ = Stage::kNone;
  std::optional<Upstream> upstream_;
  Scheduler::Target target_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CALLS_CALL_SUM_H_
