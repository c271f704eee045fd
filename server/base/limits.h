// Limits on what a client controls, besides the shapes' in kernels/head.h. All lie above real use.

#ifndef LOSSD_SERVER_BASE_LIMITS_H_
#define LOSSD_SERVER_BASE_LIMITS_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"

namespace lossd::server {

inline constexpr int64_t kMaxNameBytes = 256;
inline constexpr int64_t kMaxHeads = 4096;
inline constexpr int64_t kMaxAccumulators = 4096;
inline constexpr int64_t kMaxContributions = 1 << 18;
inline constexpr int kMaxTeachers = 256;  // Versions, of one tenant.
inline constexpr int kMaxTeachersInCall = 64;
inline constexpr int64_t kMaxTokens = 1 << 21;  // For the teachers of one call, prefetch or read.
inline constexpr int64_t kMaxSequences = 1 << 16;      // Likewise.
inline constexpr int64_t kMostTokensInWork = 1 << 18;  // So that it fits gRPC's default limit.
inline constexpr size_t kMaxPulls = 16;
inline constexpr int64_t kMaxTopTokens = 1 << 30;  // Over all the rows of a call.
inline constexpr size_t kFingerprintBytes = 16;
inline constexpr int kMaxLanes = 15;
inline constexpr int64_t kMaxGaps = 1 << 16;  // Between the pieces of one tensor.
inline constexpr int kMaxMessageBytes = 16 << 20;
inline constexpr int64_t kPieceBytes = 1 << 20;  // Of what the server sends, by default.
inline constexpr int64_t kLeastPieceBytes = 64 << 10;
inline constexpr int64_t kMostPieceBytes = 8 << 20;
inline constexpr int64_t kHostBytesPerCall = 16 << 10;  // What even an empty one is charged.
inline constexpr int64_t kHostBytesPerQuery = 512;      // With its spans.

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

#endif  // LOSSD_SERVER_BASE_LIMITS_H_
