#ifndef LOSSD_CLIENT_TEACHERS_TEACH_STREAM_H_
#define LOSSD_CLIENT_TEACHERS_TEACH_STREAM_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "lossd/client/tensor.h"
#include "lossd/client/transport/rpc.h"

namespace lossd::client::internal {

// One Teach RPC. One thread may read while another writes.
class TeachStream {
 public:
  // Blocks until the server has accepted the spec.
  static absl::StatusOr<std::shared_ptr<TeachStream>> Open(Connections& connections,
                                                           const v1::TeacherSpec& spec,
                                                           const Deadline& deadline);

  ~TeachStream();

  // Nothing, once the stream has ended well.
  absl::StatusOr<std::optional<v1::TeachResponse>> Read() ABSL_LOCKS_EXCLUDED(mu_);

  // These do nothing once the stream has ended.
  absl::Status Write(const v1::TeachRequest& request) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status WriteStates(std::span<const int32_t> token_ids, const TensorView& states,
                           std::span<const int32_t> scored = {});

  // False once a write has found the stream ended. Read then says why.
  bool takes_writes() const { return takes_writes_; }

  void Cancel() { rpc_.Cancel(); }

 private:
  TeachStream(Connections& connections, const Deadline& deadline);

  Rpc rpc_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::TeachRequest, v1::TeachResponse>> stream_;
  absl::Mutex mu_;  // Keeps a write from meeting the stream's Finish.
  std::optional<absl::Status> end_ ABSL_GUARDED_BY(mu_);
  std::atomic<bool> takes_writes_ = true;
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_TEACHERS_TEACH_STREAM_H_
