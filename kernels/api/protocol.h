// What the server and the client must agree on, and the .proto files can only say in words.

#ifndef LOSSD_KERNELS_API_PROTOCOL_H_
#define LOSSD_KERNELS_API_PROTOCOL_H_

#include <cstdint>
#include <string_view>

namespace lossd {

// The trailer of an error that is worth retrying, and the status payload that holds it: the
// milliseconds to wait first, in decimal.
inline constexpr std::string_view kRetryAfterMs = "lossd-retry-after-ms";

inline constexpr int kMaxLanes = 15;               // A call's streams besides its own.
inline constexpr int64_t kMaxBlockRows = 1 << 16;  // In one message of a loss on distributions.

}  // namespace lossd

#endif  // LOSSD_KERNELS_API_PROTOCOL_H_
