#ifndef LOSSD_SERVER_CALLS_CALL_H_
#define LOSSD_SERVER_CALLS_CALL_H_

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "lossd/server/base/download.h"
#include "lossd/server/base/outcome.h"
#include "lossd/server/base/range_set.h"
#include "lossd/server/calls/call_inputs.h"
#include "lossd/server/calls/call_spec.h"
#include "lossd/server/state/state.h"

namespace lossd::server {

enum class Gradient : uint8_t { kInput, kWeight, kBias };

// One Compute call, shared by its streams. It waits for its teachers, is admitted, takes in pieces,
// runs as a job while they still arrive, and hands out gradients as they become final. Thread-safe.
// Destroying it cancels the job, unless its contribution is on record.
class Call : public std::enable_shared_from_this<Call> {
 public:
  struct Piece {
    Gradient gradient;
    Download::Piece bytes;
  };

  // What a stream needs to know to choose its next move.
  struct Progress {
    absl::Status status;
    bool admitted = false;
    std::shared_ptr<const Outcome> outcome;
    bool finished = false;  // The client has sent all, and there is nothing left to hand out.
  };

  // Checks the spec and queues the call for its teachers and memory. `wake`, here and in Join, is
  // called after each change that its stream should look at, in any thread, and must not block.
  static absl::StatusOr<std::shared_ptr<Call>> Open(State& state, Tenant& tenant, CallSpec spec,
                                                    std::function<void()> wake);
  ~Call();

  const std::string& id() const { return id_; }

  absl::Status Join(std::function<void()> wake) ABSL_LOCKS_EXCLUDED(mu_);

  // Blocks for the copy. Only for a call that has been admitted.
  absl::Status Receive(std::string_view input, int64_t offset, const absl::Cord& bytes)
      ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Backward(double scale, std::optional<std::vector<float>> row_scales)
      ABSL_LOCKS_EXCLUDED(mu_);

  // One of its streams has sent its last message.
  absl::Status EndInput(bool is_lane) ABSL_LOCKS_EXCLUDED(mu_);

  // The first failure stands, and ends every stream.
  void Fail(const absl::Status& status) ABSL_LOCKS_EXCLUDED(mu_);

  Progress progress() const ABSL_LOCKS_EXCLUDED(mu_);

  // The piece can be read for as long as the call exists.
  std::optional<Piece> TakePiece() ABSL_LOCKS_EXCLUDED(mu_);

  // When to give up on the client; never while it is the server's turn.
  absl::Time client_deadline() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Memory {
    Reservation reservation;
    std::vector<Reservation> on_host;
    std::vector<kernels::Buffer> buffers;
  };

  struct Upstream {
    double scale = 1;
    std::optional<std::vector<float>> row_scales;
  };

  Call(State& state, Tenant& tenant, CallSpec spec);

  // Makes a change under the lock, takes every step that it allows, and wakes the streams.
  void Update(absl::FunctionRef<absl::Status()> change) ABSL_LOCKS_EXCLUDED(mu_);

  // A callback that runs change(call, arguments...) through Update, if the call still exists.
  template <typename... Arguments, typename Change>
  std::function<void(Arguments...)> Callback(Change change);

  // Wakes the streams, and stops the job if the call has failed.
  void Announce() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  absl::Status AwaitTeachers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Reserve() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status FetchTeacherRows() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status PayForGaps() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Admit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status StartJob() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Commit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  Download& download(Gradient gradient) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    return downloads_[static_cast<int>(gradient)];
  }

  State& state_;
  Tenant& tenant_;
  const std::string id_;
  const std::shared_ptr<Memory> memory_ = std::make_shared<Memory>();

  mutable absl::Mutex mu_;
  CallSpec spec_ ABSL_GUARDED_BY(mu_);                             // Its request goes to the job.
  std::vector<std::function<void()>> wakes_ ABSL_GUARDED_BY(mu_);  // One for each stream.
  int inputs_ended_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(mu_);
  CallInputs inputs_ ABSL_GUARDED_BY(mu_);
  TeacherStore::Ticket ticket_ ABSL_GUARDED_BY(mu_);
  RangeSet teacher_rows_arrived_ ABSL_GUARDED_BY(mu_);
  std::optional<absl::Duration> teacher_time_ ABSL_GUARDED_BY(mu_);
  Scheduler::JobPtr job_ ABSL_GUARDED_BY(mu_);
  int64_t rows_announced_ ABSL_GUARDED_BY(mu_) = 0;
  std::optional<Upstream> upstream_ ABSL_GUARDED_BY(mu_);
  Scheduler::Target target_ ABSL_GUARDED_BY(mu_);
  bool committed_ ABSL_GUARDED_BY(mu_) = false;
  bool on_record_ ABSL_GUARDED_BY(mu_) = false;  // This very job adds to the accumulator.
  std::array<Download, 3> downloads_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<const Outcome> outcome_ ABSL_GUARDED_BY(mu_);
  absl::Time opened_at_ ABSL_GUARDED_BY(mu_);
  std::optional<absl::Time> admitted_at_ ABSL_GUARDED_BY(mu_);
  absl::Time received_at_ ABSL_GUARDED_BY(mu_);
  absl::Time started_at_ ABSL_GUARDED_BY(mu_);
  absl::Time active_at_ ABSL_GUARDED_BY(mu_);
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CALLS_CALL_H_
