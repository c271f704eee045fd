#include "lossd/server/base/memory_budget.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/api/protocol.h"

namespace lossd::server {

absl::Status BusyError(std::string_view message) {
  absl::Status status = absl::ResourceExhaustedError(absl::StrFormat("%s; retry shortly", message));
  status.SetPayload(kRetryAfterMs, absl::Cord("100"));
  return status;
}

MemoryBudget::MemoryBudget(std::string limit_name, int64_t bytes, int max_waiting,
                           MemoryBudget* parent)
    : limit_name_(std::move(limit_name)),
      limit_bytes_(bytes),
      max_waiting_(max_waiting),
      parent_(parent) {}

MemoryBudget::~MemoryBudget() {
  LOG_IF(ERROR, reserved_bytes_ != 0 || !waiting_.empty())
      << "a reservation was never returned: " << reserved_bytes_ << " bytes of " << limit_name_
      << ", and " << waiting_.size() << " places in its queue";
}

absl::Status MemoryBudget::NoRoom(int64_t bytes, std::string_view what, int64_t free_bytes) const {
  return absl::ResourceExhaustedError(
      absl::StrFormat("%s needs %d bytes, but only %d are free of the %d that %s allows", what,
                      bytes, std::max<int64_t>(free_bytes, 0), limit_bytes(), limit_name_));
}

absl::StatusOr<Reservation> MemoryBudget::ReserveWithoutParent(
    int64_t bytes, std::string_view what, std::optional<std::string_view> tenant) {
  const absl::MutexLock lock(mu_);
  if (tenant && !shares_.Allows(*tenant, bytes, limit_bytes_)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%s needs %d bytes, but its tenant has %d already, and its share of %s is %d", what, bytes,
        shares_.Held(*tenant), limit_name_, shares_.Share(*tenant, limit_bytes_)));
  }
  const int64_t free_bytes = limit_bytes_ - reserved_bytes_;
  if (bytes > free_bytes) return NoRoom(bytes, what, free_bytes);
  reserved_bytes_ += bytes;
  std::unique_ptr<Reservation> reservation(new Reservation(*this, bytes));
  if (tenant) reservation->part_ = shares_.Take(*tenant, bytes);
  return reservation;
}

absl::StatusOr<Reservation> MemoryBudget::Reserve(int64_t bytes, std::string_view what,
                                                  std::optional<std::string_view> tenant) {
  ABSL_ASSIGN_OR_RETURN(auto reservation, ReserveWithoutParent(bytes, what, tenant));
  if (parent_ != nullptr) {
    ABSL_ASSIGN_OR_RETURN(reservation->of_parent_, parent_->Reserve(bytes, what));
  }
  return reservation;
}

absl::StatusOr<Reservation> MemoryBudget::ReserveOrBusy(int64_t bytes, std::string_view what,
                                                        std::optional<std::string_view> tenant) {
  ABSL_RETURN_IF_ERROR(CheckLimit(bytes, what));
  absl::StatusOr<std::unique_ptr<Reservation>> reservation = Reserve(bytes, what, tenant);
  if (!reservation.ok()) return BusyError(reservation.status().message());
  return reservation;
}

absl::Status MemoryBudget::CheckLimit(int64_t bytes, std::string_view what) const {
  return bytes > limit_bytes_ ? NoRoom(bytes, what, limit_bytes_) : absl::OkStatus();
}

absl::StatusOr<Reservation> MemoryBudget::Enqueue(int64_t bytes, std::string_view what,
                                                  std::function<void()> on_granted,
                                                  std::string_view tenant) {
  ABSL_RETURN_IF_ERROR(CheckLimit(bytes, what));
  std::unique_ptr<Reservation> reservation(new Reservation(*this, bytes));
  reservation->on_granted_ = std::move(on_granted);
  reservation->tenant_ = tenant;
  std::vector<std::function<void()>> granted;
  absl::Status status;
  {
    const absl::MutexLock lock(mu_);
    const int64_t places = std::max<int64_t>(shares_.Share(tenant, max_waiting_), 1);
    const int64_t ahead = std::ranges::count(waiting_, tenant, &Reservation::tenant_);
    waiting_.push_back(reservation.get());
    granted = GrantWaiting();
    if (reservation->on_granted_ && ahead >= std::min<int64_t>(places, max_waiting_)) {
      waiting_.pop_back();
      status = BusyError(absl::StrFormat("the queue is full, with %d calls", ahead));
    }
  }
  for (const auto& notify : granted) notify();
  ABSL_RETURN_IF_ERROR(status);
  return reservation;
}

void MemoryBudget::Release(Reservation& reservation) {
  std::vector<std::function<void()>> granted;
  {
    const absl::MutexLock lock(mu_);
    if (reservation.on_granted_) {
      waiting_.remove(&reservation);
    } else {
      reserved_bytes_ -= reservation.bytes_;
      reservation.part_.reset();
    }
    granted = GrantWaiting();
  }
  for (const auto& notify : granted) notify();
}

MemoryBudget::Reservation* MemoryBudget::NextWaiting() {
  Reservation* next = nullptr;
  std::set<std::string_view> seen;
  for (Reservation* each : waiting_) {
    const std::string& tenant = each->tenant_;
    if (!seen.insert(tenant).second || !shares_.Allows(tenant, each->bytes_, limit_bytes_))
      continue;
    if (next == nullptr || shares_.Held(tenant) < shares_.Held(next->tenant_)) next = each;
  }
  return next;
}

std::vector<std::function<void()>> MemoryBudget::GrantWaiting() {
  std::vector<std::function<void()>> granted;
  while (Reservation* const next = NextWaiting()) {
    if (next->bytes_ > limit_bytes_ - reserved_bytes_) break;  // Small ones must not starve it.
    reserved_bytes_ += next->bytes_;
    next->part_ = shares_.Take(next->tenant_, next->bytes_);
    granted.push_back(std::exchange(next->on_granted_, nullptr));
    waiting_.remove(next);
  }
  return granted;
}

int64_t MemoryBudget::reserved_bytes() const {
  const absl::MutexLock lock(mu_);
  return reserved_bytes_;
}

int64_t MemoryBudget::waiting() const {
  const absl::MutexLock lock(mu_);
  return std::ssize(waiting_);
}

}  // namespace lossd::server
