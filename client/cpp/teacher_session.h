#ifndef LOSSD_CLIENT_TEACHER_SESSION_H_
#define LOSSD_CLIENT_TEACHER_SESSION_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lossd/client/tensor.h"
#include "lossd/v1/teacher.pb.h"

namespace lossd::client {

namespace internal {
class TeachStream;
}  // namespace internal

// A worker's stream to one server, from Client::Teach. One thread may receive while another sends.
// It is not retried: once it has ended, the server gives its work to another worker. Destroying
// the last copy ends it, as does closing the client.
class TeacherSession {
 public:
  // Blocks until there is work for an earlier Pull. Its only end is the stream's error.
  absl::StatusOr<v1::Work> Receive() const;

  // Each blocks while the server is behind. A stream that has ended is for Receive to report.
  absl::Status Pull(int64_t max_tokens) const;
  // With the `scored` of a sequence of the work, `states` has only those tokens' rows.
  absl::Status SendStates(std::span<const int32_t> token_ids, const TensorView& states,
                          std::span<const int32_t> scored = {}) const;
  absl::Status SendFailure(std::span<const int32_t> token_ids, std::string_view reason,
                           std::span<const int32_t> scored = {}) const;

 private:
  friend class Client;

  explicit TeacherSession(std::shared_ptr<internal::TeachStream> stream)
      : stream_(std::move(stream)) {}

  std::shared_ptr<internal::TeachStream> stream_;
};

}  // namespace lossd::client

#endif  // LOSSD_CLIENT_TEACHER_SESSION_H_
