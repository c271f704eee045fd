#ifndef LOSSD_SERVER_TENANTS_ACCESS_H_
#define LOSSD_SERVER_TENANTS_ACCESS_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "lossd/server/tenants/tenants_file.h"

namespace lossd::server {

// Who a caller is, and whose teachers it may use, by the tenants file. Without such a file all
// callers are one tenant, with the empty name. Thread-safe.
class Access {
 public:
  // An empty `path` stands for no file. Nobody is let in by a file until it has been loaded.
  explicit Access(std::string path) : path_(std::move(path)) {}

  // Reads the file again, if its contents have changed. On failure the old ones stay in force, and
  // the same failure is not reported twice.
  absl::Status Reload() ABSL_LOCKS_EXCLUDED(mu_);

  // From the value of the metadata "authorization". UNAUTHENTICATED if it names no tenant.
  absl::StatusOr<TenantsFile::Holder> Authenticate(std::string_view authorization) const
      ABSL_LOCKS_EXCLUDED(mu_);

  // Whose teacher the name stands for when `tenant` uses it.
  std::string OwnerOfTeacher(const std::string& tenant, const std::string& name) const
      ABSL_LOCKS_EXCLUDED(mu_);

  // PERMISSION_DENIED if that is somebody else's.
  absl::Status CheckOwnsTeacher(const std::string& tenant, const std::string& name) const;

  // PERMISSION_DENIED unless `tenant` may read the head and the states of that owner's teacher.
  absl::Status CheckMayReadTeacher(const std::string& tenant, const std::string& owner,
                                   const std::string& name) const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  const std::string path_;
  mutable absl::Mutex mu_;
  std::optional<absl::StatusOr<std::string>> last_read_ ABSL_GUARDED_BY(mu_);
  TenantsFile file_ ABSL_GUARDED_BY(mu_);
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TENANTS_ACCESS_H_
