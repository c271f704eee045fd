#include "lossd/server/base/memory_budget.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_format.h"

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

absl::StatusOr<Reservation> MemoryBudget::Reserve(int64_t bytes, std::string_view what) {
  std::unique_ptr<Reservation> reservation;
  {
    const absl::MutexLock lock(mu_);
    const int64_t free_bytes = limit_bytes_ - reserved_bytes_;
    if (bytes > free_bytes) return NoRoom(bytes, what, free_bytes);
    reserved_bytes_ += bytes;
    reservation.reset(new Reservation(*this, bytes));
  }
  if (parent_ != nullptr) {
    ABSL_ASSIGN_OR_RETURN(reservation->of_parent_, parent_->Reserve(bytes, what));
  }
  return reservation;
}

absl::StatusOr<Reservation> MemoryBudget::ReserveOrBusy(int64_t bytes, std::string_view what) {
  ABSL_RETURN_IF_ERROR(CheckLimit(bytes, what));
  absl::StatusOr<std::unique_ptr<Reservation>> reservation = Reserve(bytes, what);
  if (!reservation.ok()) return BusyError(reservation.status().message());
  return reservation;
}

absl::Status MemoryBudget::CheckLimit(int64_t bytes, std::string_view what) const {
  return bytes > limit_bytes_ ? NoRoom(bytes, what, limit_bytes_) : absl::OkStatus();
}

absl::StatusOr<Reservation> MemoryBudget::Enqueue(int64_t bytes, std::string_view what,
                                                  std::function<void()> on_granted) {
  ABSL_RETURN_IF_ERROR(CheckLimit(bytes, what));
  std::unique_ptr<Reservation> reservation;
  {
    const absl::MutexLock lock(mu_);
    const bool must_wait = !waiting_.empty() || bytes > limit_bytes_ - reserved_bytes_;
    if (must_wait && std::ssize(waiting_) >= max_waiting_) {
      return BusyError(absl::StrFormat("the queue is full, with %d calls", waiting_.size()));
    }
    reservation.reset(new Reservation(*this, bytes));
    reservation->on_granted_ = std::move(on_granted);
    waiting_.push_back(reservation.get());
  }
  GrantWaiting();
  return reservation;
}

void MemoryBudget::Release(Reservation& reservation) {
  {
    const absl::MutexLock lock(mu_);
    if (reservation.on_granted_) {
      waiting_.remove(&reservation);
    } else {
      reserved_bytes_ -= reservation.bytes_;
    }
  }
  GrantWaiting();
}

void MemoryBudget::GrantWaiting() {
  std::vector<std::function<void()>> granted;
  {
    const absl::MutexLock lock(mu_);
    while (!waiting_.empty() && waiting_.front()->bytes_ <= limit_bytes_ - reserved_bytes_) {
      reserved_bytes_ += waiting_.front()->bytes_;
      granted.push_back(std::exchange(waiting_.front()->on_granted_, nullptr));
      waiting_.pop_front();
    }
  }
  for (const auto& notify : granted) notify();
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
