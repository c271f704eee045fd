#ifndef LOSSD_SERVER_TEACHERS_STATES_PUT_H_
#define LOSSD_SERVER_TEACHERS_STATES_PUT_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "lossd/server/base/memory_budget.h"
#include "lossd/server/teachers/teacher_store.h"

namespace lossd::server {

// States on their way to a stored teacher, which gets all of them or none. A version has one set of
// states for given tokens: the same again take no room, even while another put is still sending
// them, and any others are INVALID_ARGUMENT. Use it from one thread at a time.
class StatesPut {
 public:
  using ReserveQuota = std::function<absl::StatusOr<Reservation>(int64_t bytes)>;

  static absl::StatusOr<std::unique_ptr<StatesPut>> Open(TeacherStore& store, Teacher teacher,
                                                         ReserveQuota reserve_quota);
  StatesPut(const StatesPut&) = delete;
  ~StatesPut();

  // Starts on a whole sequence. RESOURCE_EXHAUSTED if the cache or the quota has no room for it.
  absl::Status Begin(Tokens tokens, const ScoredTokens& scored = {});

  // Its next bytes.
  absl::Status Append(const absl::Cord& bytes);

  // Adds the teacher, if it is new, and the states to it.
  absl::Status Commit();

 private:
  StatesPut(TeacherStore& store, TeacherPtr teacher, ReserveQuota reserve_quota)
      : store_(store), teacher_(std::move(teacher)), reserve_quota_(std::move(reserve_quota)) {}

  // What is stored for those tokens, or has arrived whole in any put. Null if nothing.
  SequencePtr FindKnown(const Tokens& tokens) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(store_.mu_);

  absl::Status Differs() const;

  TeacherStore& store_;
  const TeacherPtr teacher_;
  const ReserveQuota reserve_quota_;
  StoredStates arrived_ ABSL_GUARDED_BY(store_.mu_);
  SequencePtr receiving_;
  bool is_known_ = false;  // Then its bytes are compared, and not written.
  int64_t missing_bytes_ = 0;
  int64_t begun_ = 0;  // Sequences.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TEACHERS_STATES_PUT_H_
