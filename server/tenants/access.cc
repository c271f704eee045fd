#include "lossd/server/tenants/access.h"

#include <cerrno>
#include <fstream>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "lossd/server/base/names.h"

namespace lossd::server {
namespace {

constexpr std::string_view kScheme = "Bearer ";
constexpr size_t kMaxFileBytes = 1 << 20;

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string contents(kMaxFileBytes + 1, 0);
  if (file.read(contents.data(), std::ssize(contents))) {
    return absl::InvalidArgumentError(
        absl::StrFormat("it is past the limit of %d bytes", kMaxFileBytes));
  }
  if (!file.eof()) return absl::ErrnoToStatus(errno, "cannot read it");
  return contents.substr(0, file.gcount());
}

}  // namespace

absl::Status Access::Reload() {
  if (path_.empty()) return absl::OkStatus();
  const absl::StatusOr<std::string> contents = ReadFile(path_);
  {
    const absl::MutexLock lock(mu_);
    if (std::exchange(last_read_, contents) == std::optional(contents)) return absl::OkStatus();
  }
  absl::StatusOr<TenantsFile> file =
      contents.ok() ? ParseTenantsFile(*contents) : contents.status();
  if (!file.ok()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--tenants_file %s: %s", Quote(path_), file.status().message()));
  }
  LOG(INFO) << "loaded " << file->holders.size() << " tokens from --tenants_file";
  const absl::MutexLock lock(mu_);
  file_ = *std::move(file);
  return absl::OkStatus();
}

absl::StatusOr<TenantsFile::Holder> Access::Authenticate(std::string_view authorization) const {
  if (path_.empty()) return TenantsFile::Holder{};
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) {
    return absl::UnauthenticatedError(
        "this server needs a bearer token; set LOSSD_TOKEN or LOSSD_TOKEN_FILE");
  }
  const std::string digest =
      TokenDigest(absl::StripAsciiWhitespace(authorization.substr(kScheme.size())));
  const absl::MutexLock lock(mu_);
  const auto found = file_.holders.find(digest);
  if (found != file_.holders.end()) return found->second;
  return absl::UnauthenticatedError("the token is not one of this server's tenants'");
}

std::string Access::OwnerOfTeacher(const std::string& tenant, const std::string& name) const {
  const absl::MutexLock lock(mu_);
  const auto found = file_.shares.find(name);
  if (found == file_.shares.end()) return tenant;
  const TenantsFile::Share& share = found->second;
  return share.users.Has(tenant) ? share.owner : tenant;
}

absl::Status Access::CheckOwnsTeacher(const std::string& tenant, const std::string& name) const {
  if (OwnerOfTeacher(tenant, name) == tenant) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrFormat(
      "the teacher %s is another tenant's, who alone can feed, replace or drop it", Quote(name)));
}

absl::Status Access::CheckMayReadTeacher(const std::string& tenant, const std::string& owner,
                                         const std::string& name) const {
  if (tenant == owner) return absl::OkStatus();
  const absl::MutexLock lock(mu_);
  const auto share = file_.shares.find(name);
  if (share != file_.shares.end() && share->second.owner == owner &&
      share->second.readers.Has(tenant)) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(absl::StrFormat(
      "the teacher %s is another tenant's, who has not let you read its head and states; compute "
      "the loss on the server, with a lossd.Client, or have its owner list you under `export` in "
      "the tenants file",
      Quote(name)));
}

}  // namespace lossd::server
