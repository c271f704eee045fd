#include "lossd/server/tenants/tenants_file.h"

#include <openssl/sha.h>

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lossd/kernels/byte_size.h"
#include "lossd/server/base/names.h"
#include "yaml-cpp/yaml.h"

namespace lossd::server {
namespace {

constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxTokenBytes = 4096;

absl::Status Fault(const YAML::Node& at, std::string_view message) {
  return absl::InvalidArgumentError(
      absl::StrFormat("line %d: %s", std::max(at.Mark().line, 0) + 1, message));
}

// A mapping's entries. If `keys` is not empty, it lists those that are allowed.
absl::StatusOr<std::map<std::string, YAML::Node>> Entries(
    const YAML::Node& node, std::string_view what,
    std::initializer_list<std::string_view> keys = {}) {
  if (!node.IsMap()) return Fault(node, absl::StrFormat("%s must be a mapping", what));
  std::map<std::string, YAML::Node> entries;
  for (const auto& entry : node) {
    const std::string& key = entry.first.Scalar();
    if (key.empty() || (keys.size() > 0 && std::ranges::find(keys, key) == keys.end())) {
      return Fault(entry.first,
                   absl::StrFormat("the keys of %s must be %s", what,
                                   keys.size() > 0 ? absl::StrJoin(keys, ", ") : "names"));
    }
    if (!entries.emplace(key, entry.second).second) {
      return Fault(entry.first, absl::StrFormat("%s has the same key twice", what));
    }
  }
  return entries;
}

// A list of words, or one word.
absl::StatusOr<std::vector<YAML::Node>> Words(const YAML::Node& node, std::string_view what) {
  if (node.IsScalar()) return std::vector{node};
  const std::vector<YAML::Node> words(node.begin(), node.end());
  if (node.IsSequence() && std::ranges::all_of(words, &YAML::Node::IsScalar)) return words;
  return Fault(node, absl::StrFormat("%s must be a list of strings", what));
}

absl::Status AddTokens(const YAML::Node& node, const TenantsFile::Holder& holder,
                       TenantsFile& file) {
  ABSL_ASSIGN_OR_RETURN(const auto tokens, Words(node, "tokens"));
  for (const YAML::Node& token : tokens) {
    const std::string& text = token.Scalar();
    if (text.size() < kMinTokenBytes || text.size() > kMaxTokenBytes ||
        !std::ranges::all_of(text, absl::ascii_isgraph)) {
      return Fault(token,
                   absl::StrFormat("a token must be %d to %d ASCII characters, without spaces",
                                   kMinTokenBytes, kMaxTokenBytes));
    }
    if (!file.holders.emplace(TokenDigest(text), holder).second) {
      return Fault(token, "this token is given twice");
    }
  }
  return absl::OkStatus();
}

absl::Status AddShares(const YAML::Node& node, const std::string& owner,
                       const std::map<std::string, YAML::Node>& tenants, TenantsFile& file) {
  ABSL_ASSIGN_OR_RETURN(const auto teachers, Entries(node, "share"));
  for (const auto& [teacher, with] : teachers) {
    TenantsFile::Share share = {.owner = owner};
    ABSL_ASSIGN_OR_RETURN(const auto names, Words(with, "those who share a teacher"));
    for (const YAML::Node& name : names) {
      if (name.Scalar() != "*" && !tenants.contains(name.Scalar())) {
        return Fault(name,
                     absl::StrFormat("there is no tenant %s to share with", Quote(name.Scalar())));
      }
      share.users.names.insert(name.Scalar());
    }
    if (!file.shares.emplace(teacher, share).second) {
      return Fault(with, absl::StrFormat("two tenants share a teacher named %s", Quote(teacher)));
    }
  }
  return absl::OkStatus();
}

absl::Status AddExports(const YAML::Node& node, const std::string& owner,
                        const std::map<std::string, YAML::Node>& tenants, TenantsFile& file) {
  ABSL_ASSIGN_OR_RETURN(const auto teachers, Entries(node, "export"));
  for (const auto& [teacher, to] : teachers) {
    const auto share = file.shares.find(teacher);
    if (share == file.shares.end() || share->second.owner != owner) {
      return Fault(to,
                   absl::StrFormat("the tenant %s exports the teacher %s, but does not share it",
                                   Quote(owner), Quote(teacher)));
    }
    ABSL_ASSIGN_OR_RETURN(const auto names, Words(to, "those to whom a teacher is exported"));
    for (const YAML::Node& name : names) {
      if (name.Scalar() != "*" && !tenants.contains(name.Scalar())) {
        return Fault(name,
                     absl::StrFormat("there is no tenant %s to export to", Quote(name.Scalar())));
      }
      if (!share->second.users.Has(name.Scalar())) {
        return Fault(name,
                     absl::StrFormat("the teacher %s is exported to %s, but not shared with it",
                                     Quote(teacher), Quote(name.Scalar())));
      }
      share->second.readers.names.insert(name.Scalar());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<TenantsFile> Read(const YAML::Node& root) {
  ABSL_ASSIGN_OR_RETURN(auto top, Entries(root, "the file", {"tenants"}));
  ABSL_ASSIGN_OR_RETURN(const auto tenants, Entries(top["tenants"], "tenants"));
  TenantsFile file;
  for (const auto& [name, node] : tenants) {
    ABSL_ASSIGN_OR_RETURN(auto fields,
                          Entries(node, "a tenant", {"tokens", "quota", "share", "export"}));
    if (!fields.contains("tokens")) {
      return Fault(node, absl::StrFormat("the tenant %s has no tokens", Quote(name)));
    }
    kernels::ByteSize quota;
    std::string error;
    if (fields.contains("quota") && !AbslParseFlag(fields["quota"].Scalar(), &quota, &error)) {
      return Fault(fields["quota"], "for a quota, " + error);
    }
    ABSL_RETURN_IF_ERROR(AddTokens(fields["tokens"], {name, quota.bytes}, file));
    if (fields.contains("share"))
      ABSL_RETURN_IF_ERROR(AddShares(fields["share"], name, tenants, file));
    if (fields.contains("export"))
      ABSL_RETURN_IF_ERROR(AddExports(fields["export"], name, tenants, file));
  }
  return file;
}

}  // namespace

std::string TokenDigest(std::string_view token) {
  std::string digest(SHA256_DIGEST_LENGTH, 0);
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

absl::StatusOr<TenantsFile> ParseTenantsFile(const std::string& contents) {
  try {
    const std::vector<YAML::Node> documents = YAML::LoadAll(contents);
    if (documents.size() == 1) return Read(documents.front());
    return absl::InvalidArgumentError(
        absl::StrFormat("it holds %d YAML documents, but must hold one", documents.size()));
  } catch (const YAML::Exception& error) {
    // Its own message may quote a token.
    return absl::InvalidArgumentError(absl::StrFormat("line %d, column %d: this is not YAML",
                                                      error.mark.line + 1, error.mark.column + 1));
  }
}

}  // namespace lossd::server
