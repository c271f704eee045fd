// The file that names the tenants; docs/security.md has its format.

#ifndef LOSSD_SERVER_TENANTS_TENANTS_FILE_H_
#define LOSSD_SERVER_TENANTS_TENANTS_FILE_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace lossd::server {

struct TenantsFile {
  struct Holder {
    std::string tenant;
    int64_t quota_bytes = 0;  // 0 for none.
  };
  // Tenants' names, among which "*" stands for all.
  struct Audience {
    std::set<std::string> names;

    bool Has(const std::string& tenant) const {
      return names.contains(tenant) || names.contains("*");
    }
  };
  struct Share {
    std::string owner;
    Audience users;
    Audience readers;  // Those of the users who may read the head and the states.
  };

  // By the token's digest, so that the time of a look-up says nothing of a token.
  std::map<std::string, Holder> holders;
  std::map<std::string, Share> shares;  // By the teacher's name.
};

std::string TokenDigest(std::string_view token);

// INVALID_ARGUMENT with a message that says where the fault is, and holds no token.
absl::StatusOr<TenantsFile> ParseTenantsFile(const std::string& contents);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TENANTS_TENANTS_FILE_H_
