#ifndef LOSSD_SERVER_CALLS_CALL_H_
#define LOSSD_SERVER_CALLS_CALL_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "lossd/server/base/outcome.h"
#include "lossd/server/calls/call_inputs.h"
#include "lossd/server/calls/call_memory.h"
#include "lossd/server/calls/call_outputs.h"
#include "lossd/server/calls/call_spec.h"
#include "lossd/server/calls/call_streams.h"
#include "lossd/server/calls/call_sum.h"
#include "lossd/server/calls/call_times.h"
#include "lossd/server/state/state.h"

namespace lossd::server {

// One Compute call, shared by its streams. It has the lock and the order of events, and leaves the
// rest to its parts. Thread-safe. Destroying it cancels the job, unless its contribution is on
// record.
class Call : public std::enable_shared_from_this<Call> {
 public:
  using Piece = CallOutputs::Piece;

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
  // A call goes through all of these in order. One that fails stays where it was.
  enum class Stage : uint8_t {
    kAwaitingTeachers,  // It holds no device memory, and stands in no queue for it.
    kQueued,            // From Reserve on: it waits for its memory.
    kAdmitted,          // From Admit on: it takes pieces, and waits for the small inputs.
    kRunning,           // From StartJob on: its job follows the rows, and gradients go out.
    kReduced,           // From Reduced on: it has its loss. Gradients may still be to come.
  };

  Call(State& state, Tenant& tenant, CallSpec spec, std::function<void()> wake);

  // Makes a change under the lock, takes every step that it allows, and wakes the streams.
  void Update(absl::FunctionRef<absl::Status()> change) ABSL_LOCKS_EXCLUDED(mu_);

  // A callback that runs change(call, arguments...) through Update, if the call still exists.
  template <typename... Arguments, typename Change>
  std::function<void(Arguments...)> Callback(Change change);

  // Wakes the streams, and stops the job if the call has failed.
  void Announce() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void CancelJob() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // The transitions.
  void Enter(Stage next) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status AwaitTeachers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Reserve() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Admit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status StartJob() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Reduced(kernels::LossResult result) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Takes the steps that wait for input: starting the job, committing it, and giving it rows.
  absl::Status Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // The parts of Admit.
  absl::Status PrepareInputs() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status FetchTeacherRows() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status PrepareOutputs() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  State& state_;
  Tenant& tenant_;
  const std::string id_;

  mutable absl::Mutex mu_;
  Stage stage_ ABSL_GUARDED_BY(mu_) = Stage::kAwaitingTeachers;
  absl::Status status_ ABSL_GUARDED_BY(mu_);

  const std::shared_ptr<CallMemory> memory_ ABSL_PT_GUARDED_BY(mu_);
  CallSpec spec_ ABSL_GUARDED_BY(mu_);  // Its request goes to the job.
  CallStreams streams_ ABSL_GUARDED_BY(mu_);
  CallInputs inputs_ ABSL_GUARDED_BY(mu_);
  CallSum sum_ ABSL_GUARDED_BY(mu_);
  CallOutputs outputs_ ABSL_GUARDED_BY(mu_);
  CallTimes times_ ABSL_GUARDED_BY(mu_);

  TeacherStore::Ticket ticket_ ABSL_GUARDED_BY(mu_);             // Until kAdmitted.
  Scheduler::JobPtr job_ ABSL_GUARDED_BY(mu_);                   // From kRunning on.
  int64_t rows_given_ ABSL_GUARDED_BY(mu_) = 0;                  // To the job.
  std::shared_ptr<const Outcome> outcome_ ABSL_GUARDED_BY(mu_);  // In kReduced.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CALLS_CALL_H_
