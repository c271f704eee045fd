#ifndef LOSSD_SERVER_TEACHERS_DROPPED_TEACHERS_H_
#define LOSSD_SERVER_TEACHERS_DROPPED_TEACHERS_H_

#include <algorithm>
#include <string>
#include <vector>

#include "lossd/server/base/limits.h"

namespace lossd::server {

// The versions that each owner has dropped last, so that nobody waits for them to come back. Not
// thread-safe.
class DroppedTeachers {
 public:
  struct Version {
    std::string owner;
    std::string name;
    std::string version;

    bool operator==(const Version&) const = default;
  };

  void Add(const Version& dropped) {
    if (std::ranges::count(all_, dropped.owner, &Version::owner) >= kMaxTeachers) {
      all_.erase(std::ranges::find(all_, dropped.owner, &Version::owner));
    }
    all_.push_back(dropped);
  }

  void Remove(const Version& made_anew) { std::erase(all_, made_anew); }

  const std::vector<Version>& all() const { return all_; }

 private:
  std::vector<Version> all_;  // The oldest comes first.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TEACHERS_DROPPED_TEACHERS_H_
