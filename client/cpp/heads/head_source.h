#ifndef LOSSD_CLIENT_HEADS_HEAD_SOURCE_H_
#define LOSSD_CLIENT_HEADS_HEAD_SOURCE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "lossd/client/head.h"
#include "lossd/client/tensor.h"
#include "lossd/client/tensors/packed_rows.h"
#include "lossd/client/transport/connections.h"
#include "lossd/v1/head.pb.h"

namespace lossd::client::internal {

// All that it takes to upload one version of a head, the first time and again. Thread-safe.
class HeadSource {
 public:
  // Checks the views, fingerprints them, and uploads the head. Borrows `weight` for good.
  static absl::StatusOr<std::shared_ptr<HeadSource>> Put(std::shared_ptr<Connections> connections,
                                                         std::string_view name,
                                                         const TensorView& weight,
                                                         const HeadOptions& options);

  // Finds one that the server holds. There is then nothing to upload it from.
  static absl::StatusOr<std::shared_ptr<HeadSource>> Get(std::shared_ptr<Connections> connections,
                                                         std::string_view name,
                                                         std::optional<std::string_view> version);

  const v1::HeadSpec& spec() const { return header_.spec(); }

  // Uploads the head if the server lacks it. Of the threads that miss it
  // together, one uploads and the others wait. FAILED_PRECONDITION if the weight has changed, or
  // the head has been released.
  absl::Status Restore(Connections& connections, const Deadline& deadline) ABSL_LOCKS_EXCLUDED(mu_);

  // Says whether it can be restored once the caller has let go of the weight. Unless that has a
  // Storage, this copies it, if it takes no more than `most_bytes`.
  bool Keep(int64_t most_bytes) ABSL_LOCKS_EXCLUDED(mu_);

  // Frees the head on the server. Once this returns, the weight's memory is never read again.
  absl::Status Release() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  HeadSource() = default;

  // With its base, if the server lacks that too.
  absl::Status Upload(Connections& connections, const Deadline& deadline,
                      const std::function<void(int64_t)>& progress = nullptr) const;

  std::shared_ptr<Connections> connections_;
  v1::PutHeadHeader header_;
  PackedRows weight_;  // Empty if it is somebody else's.
  std::string bias_bytes_;
  PackedRows bias_;
  std::shared_ptr<HeadSource> base_;  // Or null.

  absl::Mutex mu_;
  bool released_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_HEADS_HEAD_SOURCE_H_
