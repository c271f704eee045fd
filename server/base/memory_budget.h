#ifndef LOSSD_SERVER_BASE_MEMORY_BUDGET_H_
#define LOSSD_SERVER_BASE_MEMORY_BUDGET_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "lossd/server/base/shares.h"

namespace lossd::server {

// RESOURCE_EXHAUSTED with that payload.
absl::Status BusyError(std::string_view message);

// Bytes promised before they are allocated. Those that are asked for in a tenant's name are kept to
// its share. Thread-safe, and outlives its reservations.
class MemoryBudget {
 public:
  // Holds bytes, or a place in the queue for them, until it is destroyed.
  class Reservation {
   public:
    Reservation(const Reservation&) = delete;
    ~Reservation() { budget_.Release(*this); }

   private:
    friend class MemoryBudget;
    Reservation(MemoryBudget& budget, int64_t bytes) : budget_(budget), bytes_(bytes) {}

    MemoryBudget& budget_;
    int64_t bytes_;
    std::function<void()> on_granted_;  // Set while it waits.
    std::string tenant_;                // Of one that was queued.
    Shares::Part part_;
    std::unique_ptr<Reservation> of_parent_;
  };

  // `limit_name` tells the operator which setting to raise. What Reserve takes from this budget
  // it also takes from `parent`, if there is one.
  MemoryBudget(std::string limit_name, int64_t bytes, int max_waiting = 0,
               MemoryBudget* parent = nullptr);

  // Logs an error if a reservation was never returned.
  ~MemoryBudget();

  // Never waits; RESOURCE_EXHAUSTED if the bytes do not fit now.
  absl::StatusOr<std::unique_ptr<Reservation>> Reserve(int64_t bytes, std::string_view what,
                                                       std::optional<std::string_view> tenant = {})
      ABSL_LOCKS_EXCLUDED(mu_);

  // The same, but BusyError if they may fit later.
  absl::StatusOr<std::unique_ptr<Reservation>> ReserveOrBusy(
      int64_t bytes, std::string_view what, std::optional<std::string_view> tenant = {})
      ABSL_LOCKS_EXCLUDED(mu_);

  // Reserve, for bytes that lie in another memory than the parent's.
  absl::StatusOr<std::unique_ptr<Reservation>> ReserveWithoutParent(
      int64_t bytes, std::string_view what, std::optional<std::string_view> tenant = {})
      ABSL_LOCKS_EXCLUDED(mu_);

  // RESOURCE_EXHAUSTED if the bytes can never fit.
  absl::Status CheckLimit(int64_t bytes, std::string_view what) const;

  // The tenant that holds least goes first, and each one's requests in their order. Calls
  // `on_granted`, which must not block, once the bytes are held: perhaps before it returns, and
  // perhaps in another thread. RESOURCE_EXHAUSTED if they can never fit; BusyError if the tenant's
  // share of the queue is full.
  absl::StatusOr<std::unique_ptr<Reservation>> Enqueue(int64_t bytes, std::string_view what,
                                                       std::function<void()> on_granted,
                                                       std::string_view tenant = {})
      ABSL_LOCKS_EXCLUDED(mu_);

  // For a budget without a queue. What is reserved stays so, even past a lower limit.
  void set_limit_bytes(int64_t bytes) { limit_bytes_ = bytes; }

  int64_t limit_bytes() const { return limit_bytes_; }
  int64_t reserved_bytes() const ABSL_LOCKS_EXCLUDED(mu_);
  int64_t free_bytes() const { return limit_bytes() - reserved_bytes(); }
  int64_t waiting() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  void Release(Reservation& reservation) ABSL_LOCKS_EXCLUDED(mu_);

  // The one to be granted next, whether it fits yet or not. Null if none is within its share.
  Reservation* NextWaiting() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Returns the callbacks, for the caller to run without the lock.
  std::vector<std::function<void()>> GrantWaiting() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  absl::Status NoRoom(int64_t bytes, std::string_view what, int64_t free_bytes) const;

  const std::string limit_name_;
  std::atomic<int64_t> limit_bytes_;
  const int max_waiting_;
  MemoryBudget* const parent_;
  Shares shares_;
  mutable absl::Mutex mu_;
  int64_t reserved_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  std::list<Reservation*> waiting_ ABSL_GUARDED_BY(mu_);
};

using Reservation = std::unique_ptr<MemoryBudget::Reservation>;

}  // namespace lossd::server

#endif  // LOSSD_SERVER_BASE_MEMORY_BUDGET_H_
