#ifndef LOSSD_CLIENT_INTERNAL_LEDGER_H_
#define LOSSD_CLIENT_INTERNAL_LEDGER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "lossd/client/accumulator.h"
#include "lossd/client/internal/connections.h"
#include "lossd/v1/accumulator.pb.h"
#include "lossd/v1/tensor.pb.h"

namespace lossd::client::internal {

// What an Accumulator knows of its current step. Each step has a sum of its own on the server,
// NAME/STEP, so that a straggler from one step cannot reach the next. Thread-safe.
class Ledger {
 public:
  // An empty name stands for a random one.
  Ledger(std::shared_ptr<Connections> connections, std::string_view name);

  // A fresh id in the current step. It is not counted.
  v1::Contribution NewContribution() ABSL_LOCKS_EXCLUDED(mu_);

  // Counts a call, and keeps the step from ending until Leave is told how the call did.
  void Enter() ABSL_LOCKS_EXCLUDED(mu_);
  void Leave(const absl::Status& status, const v1::TensorSpec& weight) ABSL_LOCKS_EXCLUDED(mu_);

  // As in Accumulator.
  int64_t contributions() const { return contributions_; }
  absl::Status Read(const ReadOptions& options) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Discard() ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status NextStep() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  bool IsQuiet() const ABSL_SHARED_LOCKS_REQUIRED(mu_) { return running_ == 0; }
  std::string SumName() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status DropAndAdvance(absl::Time deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::shared_ptr<Connections> connections_;
  const std::string name_;

  absl::Mutex mu_;  // Held throughout a read, so that calls made meanwhile go to the next step.
  int64_t step_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t running_ ABSL_GUARDED_BY(mu_) = 0;
  std::atomic<int64_t> contributions_ = 0;                     // Written under mu_.
  std::optional<v1::TensorSpec> weight_ ABSL_GUARDED_BY(mu_);  // Of the last call's head.
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_INTERNAL_LEDGER_H_
