#include "lossd/server/state/call_registry.h"

#include <utility>

namespace lossd::server {

void CallRegistry::Add(const std::string& id, std::weak_ptr<Call> call) {
  const absl::MutexLock lock(mu_);
  calls_[id] = std::move(call);
}

void CallRegistry::Remove(const std::string& id) {
  const absl::MutexLock lock(mu_);
  calls_.erase(id);
}

absl::StatusOr<std::shared_ptr<Call>> CallRegistry::Find(const std::string& id) {
  const absl::MutexLock lock(mu_);
  if (const auto found = calls_.find(id); found != calls_.end()) {
    if (std::shared_ptr<Call> call = found->second.lock()) return call;
  }
  return absl::NotFoundError("there is no call with that id to join");
}

}  // namespace lossd::server
