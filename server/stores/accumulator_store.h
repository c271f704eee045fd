#ifndef LOSSD_SERVER_STORES_ACCUMULATOR_STORE_H_
#define LOSSD_SERVER_STORES_ACCUMULATOR_STORE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/head_gradient.h"
#include "lossd/server/base/download.h"
#include "lossd/server/base/memory_budget.h"

namespace lossd::server {

// The accumulators of one tenant: sums of head gradients, and who has added to them. Thread-safe.
class AccumulatorStore {
  struct Tally;

 public:
  // A sum. Holding it keeps its memory.
  using Sum = std::shared_ptr<kernels::HeadGradient>;

  // A read of a sum as it was with some number of contributions. Holding it keeps the sum's memory.
  class Reading {
   public:
    const Sum& sum() const { return sum_; }

    // Blocks for the copy of a piece of the sum, which the scheduler must have settled since the
    // read began. FAILED_PRECONDITION, and nothing is read, if a contribution has come since then.
    absl::StatusOr<absl::Cord> Copy(const Download::Piece& piece, kernels::Backend& backend) const;

   private:
    friend class AccumulatorStore;
    Reading(std::string name, Sum sum, std::shared_ptr<Tally> tally, int64_t contributions)
        : name_(std::move(name)),
          sum_(std::move(sum)),
          tally_(std::move(tally)),
          contributions_(contributions) {}

    std::string name_;
    Sum sum_;
    std::shared_ptr<Tally> tally_;
    int64_t contributions_;
  };

  // Sums draw on `budget`, and the record of their contributions on `host`.
  AccumulatorStore(kernels::Backend& backend, MemoryBudget& budget, MemoryBudget& host)
      : backend_(backend), budget_(budget), host_(host) {}

  // The sum that a call will contribute to. A new one lasts only as long as the result, until it
  // has its first contribution.
  absl::StatusOr<Sum> Open(const std::string& name, const kernels::HeadGradientSpec& spec)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Records a contribution and calls `add`, before any later read can begin. Does neither if the id
  // is on record. Waits for pieces that are being copied. FAILED_PRECONDITION if the sum has been
  // sealed or dropped since Open.
  absl::Status Record(const std::string& name, const Sum& sum, const std::string& id,
                      absl::FunctionRef<void()> add) ABSL_LOCKS_EXCLUDED(mu_);

  // Begins a read, if the sum has just that many contributions and passes `check`. Unless
  // `keep_open`, the sum is then sealed, and takes no new ones.
  absl::StatusOr<Reading> BeginRead(
      const std::string& name, int64_t expected, bool keep_open,
      absl::FunctionRef<absl::Status(const kernels::HeadGradient&)> check) ABSL_LOCKS_EXCLUDED(mu_);

  bool Contains(const std::string& name) const ABSL_LOCKS_EXCLUDED(mu_);
  bool Drop(const std::string& name) ABSL_LOCKS_EXCLUDED(mu_);

  // A client has gone that held a series: those whose names have that before their last "/".
  void MarkReleased(const std::string& series) ABSL_LOCKS_EXCLUDED(mu_);

  // Drops one that is abandoned. False if there is none.
  bool DropAbandoned(absl::FunctionRef<bool(const std::string& series)> is_held)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Drops those last used before that time.
  void Expire(absl::Time before) ABSL_LOCKS_EXCLUDED(mu_);

  // How many have contributions.
  int64_t size() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  // Copies share its lock, so that no contribution can start to change the sum under one.
  struct Tally {
    absl::Mutex mu;
    int64_t contributions ABSL_GUARDED_BY(mu) = 0;
  };

  struct Entry {
    std::weak_ptr<kernels::HeadGradient> sum;
    Sum kept;  // From the first contribution on.
    std::set<std::string> ids;
    std::vector<Reservation> of_ids;
    std::shared_ptr<Tally> tally = std::make_shared<Tally>();
    bool sealed = false;
    bool left = false;  // By a client, since a call or a read last began on it.
    absl::Time last_used;
  };

  kernels::Backend& backend_;
  MemoryBudget& budget_;
  MemoryBudget& host_;
  mutable absl::Mutex mu_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mu_);
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_STORES_ACCUMULATOR_STORE_H_
