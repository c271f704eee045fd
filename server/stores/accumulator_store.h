#ifndef LOSSD_SERVER_STORES_ACCUMULATOR_STORE_H_
#define LOSSD_SERVER_STORES_ACCUMULATOR_STORE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "lossd/kernels/backend.h"
#include "lossd/kernels/head_gradient.h"
#include "lossd/server/base/memory_budget.h"

namespace lossd::server {

// The accumulators of one tenant: sums of head gradients, and who has added to them. Thread-safe.
class AccumulatorStore {
 public:
  // A sum. Holding it keeps its memory.
  using Sum = std::shared_ptr<kernels::HeadGradient>;

  // Sums draw on `budget`, and the record of their contributions on `host`.
  AccumulatorStore(kernels::Backend& backend, MemoryBudget& budget, MemoryBudget& host)
      : backend_(backend), budget_(budget), host_(host) {}

  // The sum that a call will contribute to. A new one lasts only as long as the result, until it
  // has its first contribution.
  absl::StatusOr<Sum> Open(const std::string& name, const kernels::HeadGradientSpec& spec)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Records a contribution and calls `add`, before any later read can begin. Does neither if the id
  // is on record. FAILED_PRECONDITION if the sum has been read or dropped since Open.
  absl::Status Record(const std::string& name, const Sum& sum, const std::string& id,
                      absl::FunctionRef<void()> add) ABSL_LOCKS_EXCLUDED(mu_);

  // The sum, if it has just that many contributions and passes `check`. It then takes no new ones.
  absl::StatusOr<Sum> Seal(const std::string& name, int64_t expected,
                           absl::FunctionRef<absl::Status(const kernels::HeadGradient&)> check)
      ABSL_LOCKS_EXCLUDED(mu_);

  bool Contains(const std::string& name) const ABSL_LOCKS_EXCLUDED(mu_);
  bool Drop(const std::string& name) ABSL_LOCKS_EXCLUDED(mu_);

  // Drops those last used before that time.
  void Expire(absl::Time before) ABSL_LOCKS_EXCLUDED(mu_);

  // How many have contributions.
  int64_t size() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Entry {
    std::weak_ptr<kernels::HeadGradient> sum;
    Sum kept;  // From the first contribution on.
    std::set<std::string> ids;
    std::vector<Reservation> of_ids;
    bool sealed = false;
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
