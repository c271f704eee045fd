#ifndef LOSSD_SERVER_BASE_SHARES_H_
#define LOSSD_SERVER_BASE_SHARES_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace lossd::server {

// How much of something each tenant has. It is divided equally among those that have some, or have
// lately asked, so that a tenant finds room at its next step. Thread-safe, and outlives its parts.
class Shares {
 public:
  // Counts as the tenant's until it is destroyed.
  using Part = std::shared_ptr<const void>;

  Part Take(std::string_view tenant, int64_t amount) ABSL_LOCKS_EXCLUDED(mu_);

  int64_t Held(std::string_view tenant) const ABSL_LOCKS_EXCLUDED(mu_);

  // The tenant's share of `whole`. It counts as having asked.
  int64_t Share(std::string_view tenant, int64_t whole) ABSL_LOCKS_EXCLUDED(mu_);

  // Whether it may take that much more, as far as other tenants are concerned. One that has nothing
  // may, so that a request larger than a share still runs. It counts as having asked.
  bool Allows(std::string_view tenant, int64_t amount, int64_t whole) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Account {
    int64_t held = 0;
    absl::Time active_at;
  };

  void Add(const std::string& tenant, int64_t amount) ABSL_LOCKS_EXCLUDED(mu_);

  mutable absl::Mutex mu_;
  std::map<std::string, Account, std::less<>> accounts_ ABSL_GUARDED_BY(mu_);
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_BASE_SHARES_H_
