#ifndef LOSSD_SERVER_BASE_FAIR_ORDER_H_
#define LOSSD_SERVER_BASE_FAIR_ORDER_H_

#include <cstdint>
#include <map>
#include <string>

namespace lossd::server {

// Whose turn it is, so that tenants that all have work get equal amounts of it done, whatever its
// pieces cost and however many wait. This is start-time fair queueing: a tenant leads by what it
// has had beyond the others, and saves up nothing while it is away. Not thread-safe.
class FairOrder {
 public:
  // Whether `a` goes first: it leads by less or, failing that, has waited longer.
  bool Before(const std::string& a, const std::string& b) const;

  // The tenant takes a turn.
  void Charge(const std::string& tenant, double cost);

  // Whether it leads one that has had any of the last few turns, and so may be back at any moment.
  bool LeadsARecentTenant(const std::string& tenant) const;

 private:
  struct Account {
    double lead = 0;
    int64_t last_turn = 0;
  };

  Account AccountOf(const std::string& tenant) const;

  std::map<std::string, Account> accounts_;
  int64_t turns_ = 0;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_BASE_FAIR_ORDER_H_
