// The names and fingerprints that clients choose.

#ifndef LOSSD_SERVER_BASE_NAMES_H_
#define LOSSD_SERVER_BASE_NAMES_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "lossd/server/base/limits.h"

namespace lossd::server {

// A client's text, made safe for a message or a log line.
inline std::string Quote(std::string_view text) {
  return absl::StrFormat("\"%s\"", absl::Utf8SafeCHexEscape(text));
}

inline absl::Status CheckName(std::string_view field, std::string_view name) {
  if (name.empty()) return absl::InvalidArgumentError(absl::StrFormat("%s is empty", field));
  if (std::ssize(name) <= kMaxNameBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("%s has %d bytes, past the limit of %d", field, name.size(), kMaxNameBytes));
}

inline absl::Status CheckFingerprint(std::string_view field, std::string_view bytes) {
  if (bytes.size() == kFingerprintBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has %d bytes, but must have %d", field, bytes.size(), kFingerprintBytes));
}

}  // namespace lossd::server

#endif  // LOSSD_SERVER_BASE_NAMES_H_
