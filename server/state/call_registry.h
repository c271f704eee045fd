#ifndef LOSSD_SERVER_STATE_CALL_REGISTRY_H_
#define LOSSD_SERVER_STATE_CALL_REGISTRY_H_

#include <map>
#include <memory>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace lossd::server {

class Call;

// The running calls of one tenant, by id, for their lanes to find. Thread-safe.
class CallRegistry {
 public:
  void Add(const std::string& id, std::weak_ptr<Call> call) ABSL_LOCKS_EXCLUDED(mu_);
  void Remove(const std::string& id) ABSL_LOCKS_EXCLUDED(mu_);
  absl::StatusOr<std::shared_ptr<Call>> Find(const std::string& id) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::Mutex mu_;
  std::map<std::string, std::weak_ptr<Call>> calls_ ABSL_GUARDED_BY(mu_);
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_STATE_CALL_REGISTRY_H_
