#ifndef LOSSD_SERVER_STORES_HOLDS_H_
#define LOSSD_SERVER_STORES_HOLDS_H_

#include <compare>
#include <cstdint>
#include <set>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace lossd::server {

// What live clients say that they are using. A thing is abandoned if a client has left it, nobody
// has used it since, and nobody holds it. Its store knows the first two. Thread-safe.
class Holds {
 public:
  enum class Kind : uint8_t { kHead, kAccumulators, kTeacher };

  struct Key {
    Kind kind;
    std::string owner;
    std::string name;
    std::string version;

    auto operator<=>(const Key&) const = default;
  };

  void Add(const Key& key) ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::MutexLock lock(mu_);
    keys_.insert(key);
  }

  // Undoes one Add.
  void Remove(const Key& key) ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::MutexLock lock(mu_);
    keys_.erase(keys_.find(key));
  }

  bool Has(const Key& key) const ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::MutexLock lock(mu_);
    return keys_.contains(key);
  }

 private:
  mutable absl::Mutex mu_;
  std::multiset<Key> keys_ ABSL_GUARDED_BY(mu_);
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_STORES_HOLDS_H_
