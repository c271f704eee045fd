#ifndef LOSSD_SERVER_CALLS_CALL_MEMORY_H_
#define LOSSD_SERVER_CALLS_CALL_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/head_gradient.h"
#include "lossd/server/base/memory_budget.h"
#include "lossd/server/calls/call_spec.h"
#include "lossd/server/state/state.h"

namespace lossd::server {

// A call's shares of the budgets, and the buffers under them. Its job and its own sum hold it too,
// since the device may still use them when the call is gone. Not thread-safe.
class CallMemory : public std::enable_shared_from_this<CallMemory> {
 public:
  CallMemory(State& state, const Tenant& tenant) : state_(state), tenant_(tenant) {}

  // The first step. RESOURCE_EXHAUSTED also if the rest of the call can never fit.
  absl::Status ReserveOnHost(const CallSpec& spec);

  // Calls `granted`, which must not block, once the whole call's memory is held: perhaps before it
  // returns. A call that awaits its backward message is refused rather than queued.
  absl::Status Reserve(const CallSpec& spec, const std::function<void()>& granted);

  // These two take up what has been granted.
  absl::StatusOr<std::byte*> Allocate(int64_t bytes);
  absl::StatusOr<std::shared_ptr<kernels::HeadGradient>> AllocateSum(
      const kernels::HeadGradientSpec& spec);

  // For the record of that many separate ranges of input. Call it whenever one may have been added.
  absl::Status PayForRanges(int64_t ranges);

 private:
  State& state_;
  const Tenant& tenant_;
  Reservation reservation_;
  std::vector<Reservation> on_host_;
  std::vector<kernels::Buffer> buffers_;  // After their reservation, so that they are freed first.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CALLS_CALL_MEMORY_H_
