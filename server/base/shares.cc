#include "lossd/server/base/shares.h"

#include "absl/time/clock.h"

namespace lossd::server {
namespace {

// Longer than a refused client waits to try again, and than most trainers take between calls.
constexpr absl::Duration kActiveFor = absl::Seconds(10);

}  // namespace

void Shares::Add(const std::string& tenant, int64_t amount) {
  const absl::MutexLock lock(mu_);
  Account& account = accounts_[tenant];
  account = {account.held + amount, absl::Now()};
}

Shares::Part Shares::Take(std::string_view tenant, int64_t amount) {
  Add(std::string(tenant), amount);
  return {this,
          [this, tenant = std::string(tenant), amount](const void*) { Add(tenant, -amount); }};
}

int64_t Shares::Held(std::string_view tenant) const {
  const absl::MutexLock lock(mu_);
  const auto found = accounts_.find(tenant);
  return found == accounts_.end() ? 0 : found->second.held;
}

int64_t Shares::Share(std::string_view tenant, int64_t whole) {
  const absl::MutexLock lock(mu_);
  const absl::Time now = absl::Now();
  accounts_[std::string(tenant)].active_at = now;
  std::erase_if(accounts_, [&](const auto& item) {
    return item.second.held == 0 && item.second.active_at < now - kActiveFor;
  });
  return whole / std::ssize(accounts_);
}

bool Shares::Allows(std::string_view tenant, int64_t amount, int64_t whole) {
  const int64_t share = Share(tenant, whole);
  const int64_t held = Held(tenant);
  return share == whole || held == 0 || amount <= share - held;
}

}  // namespace lossd::server
