#include "lossd/server/base/fair_order.h"

#include <algorithm>
#include <ranges>
#include <tuple>

namespace lossd::server {
namespace {

// To a tenant that stays away for longer, one more turn's wait hardly matters.
constexpr int64_t kRecentTurns = 16;

}  // namespace

FairOrder::Account FairOrder::AccountOf(const std::string& tenant) const {
  const auto found = accounts_.find(tenant);
  return found == accounts_.end() ? Account{} : found->second;
}

bool FairOrder::Before(const std::string& a, const std::string& b) const {
  const Account first = AccountOf(a);
  const Account second = AccountOf(b);
  return std::tie(first.lead, first.last_turn) < std::tie(second.lead, second.last_turn);
}

void FairOrder::Charge(const std::string& tenant, double cost) {
  const double start = AccountOf(tenant).lead;
  for (Account& account : std::views::values(accounts_)) {
    account.lead = std::max(account.lead - start, 0.0);
  }
  accounts_[tenant] = {cost, ++turns_};
}

bool FairOrder::LeadsARecentTenant(const std::string& tenant) const {
  const double lead = AccountOf(tenant).lead;
  return std::ranges::any_of(std::views::values(accounts_), [&](const Account& other) {
    return other.lead < lead && turns_ - other.last_turn < kRecentTurns;
  });
}

}  // namespace lossd::server
