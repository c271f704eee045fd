#ifndef LOSSD_CLIENT_CALLS_STEP_SUM_H_
#define LOSSD_CLIENT_CALLS_STEP_SUM_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "lossd/client/accumulator.h"
#include "lossd/client/calls/call.h"
#include "lossd/client/transport/connections.h"
#include "lossd/v1/accumulator.pb.h"
#include "lossd/v1/head.pb.h"

namespace lossd::client::internal {

// What an Accumulator knows of its current step. Each step has a sum of its own on the server,
// NAME/STEP, so that a straggler from one step cannot reach the next. Thread-safe.
class StepSum {
 public:
  // An empty name stands for a random one.
  StepSum(std::shared_ptr<Connections> connections, std::string_view name);

  // A fresh id in the current step. It is not counted.
  v1::Contribution NewContribution() ABSL_LOCKS_EXCLUDED(mu_);

  // Whether a call whose snapshots take that much could be kept now.
  bool CanKeep(int64_t bytes) ABSL_LOCKS_EXCLUDED(mu_);

  // Counts a call, and keeps the step from ending until Leave is told how the call did. `again`
  // would make the same contribution, from snapshots alone; null if that was not possible.
  void Enter() ABSL_LOCKS_EXCLUDED(mu_);
  void Leave(const absl::Status& status, const v1::HeadSpec& head,
             std::shared_ptr<const Call> again) ABSL_LOCKS_EXCLUDED(mu_);

  // As in Accumulator.
  int64_t contributions() ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Read(const ReadOptions& options) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Peek(const ReadOptions& options) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Replay(const ReadOptions& options) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Discard() ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status NextStep() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Step {
    int64_t number = 0;
    int64_t contributions = 0;
    std::vector<std::shared_ptr<const Call>> kept;
    int64_t kept_bytes = 0;
    std::string why_not_kept;  // Empty while every contribution is.
  };

  bool IsQuiet() const ABSL_SHARED_LOCKS_REQUIRED(mu_) { return running_ == 0 && !reading_; }
  bool IsNotReading() const ABSL_SHARED_LOCKS_REQUIRED(mu_) { return !reading_; }
  std::string NameOf(const Step& step) const;

  // Waits for the calls that are running, checks the options, and returns the step as it is then.
  // With `ends`, calls that are made meanwhile wait for the next step.
  absl::StatusOr<Step> BeginRead(const ReadOptions& options, bool ends) ABSL_LOCKS_EXCLUDED(mu_);

  // Each is DATA_LOSS if the step cannot be had.
  absl::Status Download(const std::string& name, int64_t expected, const ReadOptions& options,
                        const Deadline& deadline, bool closes = true);
  absl::Status SendAgainAndDownload(const Step& step, const std::string& name,
                                    const ReadOptions& options, const Deadline& deadline);

  absl::Status Drop(const std::string& name, const Deadline& deadline);

  const std::shared_ptr<Connections> connections_;
  const std::string name_;

  absl::Mutex mu_;
  std::shared_ptr<const void> hold_ ABSL_GUARDED_BY(mu_);  // From the first contribution on.
  Step step_ ABSL_GUARDED_BY(mu_);
  int64_t running_ ABSL_GUARDED_BY(mu_) = 0;
  bool reading_ ABSL_GUARDED_BY(mu_) = false;
  std::optional<v1::HeadSpec> head_ ABSL_GUARDED_BY(mu_);  // The last call's.
};

}  // namespace lossd::client::internal

#endif  // LOSSD_CLIENT_CALLS_STEP_SUM_H_
