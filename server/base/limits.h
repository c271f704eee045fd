// Limits on what a client controls, besides the shapes' in kernels/head.h. All lie above real use.

#ifndef LOSSD_SERVER_BASE_LIMITS_H_
#define LOSSD_SERVER_BASE_LIMITS_H_

#include <cstddef>
#include <cstdint>

namespace lossd::server {

inline constexpr int64_t kMaxNameBytes = 256;
inline constexpr int64_t kMaxHeads = 4096;
inline constexpr int64_t kMaxAccumulators = 4096;
inline constexpr int64_t kMaxContributions = 1 << 18;
inline constexpr int kMaxTeachers = 256;  // Versions, of one tenant.
inline constexpr int kMaxTeachersInCall = 64;
inline constexpr int64_t kMaxTokens = 1 << 21;  // For the teachers of one call, prefetch or read.
inline constexpr int64_t kMaxSequences = 1 << 16;     // Likewise.
inline constexpr int64_t kMaxTokensInWork = 1 << 18;  // So that it fits gRPC's default limit.
inline constexpr size_t kMaxPulls = 16;
inline constexpr int64_t kMaxTopTokens = 1 << 30;  // Over all the rows of a call.
inline constexpr size_t kFingerprintBytes = 16;
inline constexpr int64_t kMaxGaps = 1 << 16;  // Between the pieces of one tensor.
inline constexpr int kMaxMessageBytes = 16 << 20;
inline constexpr int64_t kPieceBytes = 1 << 20;  // Of what the server sends, by default.
inline constexpr int64_t kMinPieceBytes = 64 << 10;
inline constexpr int64_t kMaxPieceBytes = 8 << 20;
inline constexpr int64_t kHostBytesPerCall = 16 << 10;  // What even an empty one is charged.
inline constexpr int64_t kHostBytesPerQuery = 512;      // With its spans.

}  // namespace lossd::server

#endif  // LOSSD_SERVER_BASE_LIMITS_H_
