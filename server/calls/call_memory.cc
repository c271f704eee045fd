#include "lossd/server/calls/call_memory.h"

#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"

namespace lossd::server {
namespace {

constexpr int64_t kRangesPerReservation = 64;
constexpr int64_t kBytesPerRange = 128;

std::string_view Describe(const CallSpec& spec) {
  return spec.await_backward ? "a call that awaits its backward message" : "the call";
}

}  // namespace

absl::Status CallMemory::ReserveOnHost(const CallSpec& spec) {
  const MemoryBudget& budget = spec.await_backward ? state_.open_calls : state_.calls;
  ABSL_RETURN_IF_ERROR(budget.CheckLimit(spec.Bytes(), Describe(spec)));
  ABSL_ASSIGN_OR_RETURN(
      on_host_.emplace_back(),
      state_.host.ReserveOrBusy(spec.HostBytes(), "on the host, the call", tenant_.name));
  return absl::OkStatus();
}

absl::Status CallMemory::Reserve(const CallSpec& spec, const std::function<void()>& granted) {
  ABSL_ASSIGN_OR_RETURN(
      reservation_,
      spec.await_backward
          ? state_.open_calls.Reserve(spec.Bytes(), Describe(spec), tenant_.name)
          : state_.calls.Enqueue(spec.Bytes(), Describe(spec), granted, tenant_.name));
  if (spec.await_backward) granted();
  return absl::OkStatus();
}

absl::StatusOr<std::byte*> CallMemory::Allocate(int64_t bytes) {
  ABSL_ASSIGN_OR_RETURN(kernels::Buffer buffer, state_.backend->Allocate(bytes));
  return buffers_.emplace_back(std::move(buffer)).get();
}

absl::StatusOr<std::shared_ptr<kernels::HeadGradient>> CallMemory::AllocateSum(
    const kernels::HeadGradientSpec& spec) {
  ABSL_ASSIGN_OR_RETURN(auto sum, kernels::HeadGradient::Allocate(*state_.backend, spec));
  auto free = [self = shared_from_this()](kernels::HeadGradient* ended) mutable {
    delete ended;
    self.reset();
  };
  return std::shared_ptr<kernels::HeadGradient>(sum.release(), std::move(free));
}

absl::Status CallMemory::PayForRanges(int64_t ranges) {
  if (ranges < std::ssize(on_host_) * kRangesPerReservation) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(Reservation more,
                        state_.host.ReserveOrBusy(kRangesPerReservation * kBytesPerRange,
                                                  "the record of the pieces"));
  on_host_.push_back(std::move(more));
  return absl::OkStatus();
}

}  // namespace lossd::server
