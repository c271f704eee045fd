#ifndef LOSSD_SERVER_CALLS_STATES_READ_H_
#define LOSSD_SERVER_CALLS_STATES_READ_H_

#include <cstdint>
#include <functional>
#include <future>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "lossd/server/base/memory_budget.h"
#include "lossd/server/state/state.h"
#include "lossd/server/teachers/teacher.h"
#include "lossd/server/teachers/teacher_store.h"

namespace lossd::server {

// Sequences' states on their way from the cache to a client. It waits for teachers as a call does,
// and then hands the states out in order, without a copy. Not thread-safe.
class StatesRead {
 public:
  struct Piece {
    absl::Cord bytes;                    // Valid for as long as it exists, even past the State.
    std::vector<SequencePtr> sequences;  // Keep those bytes in the cache, and within its budget.
  };

  // `wake` is called once the teachers have answered, in any thread, and must not block.
  static absl::StatusOr<StatesRead> Open(State& state, const Tenant& tenant,
                                         std::vector<TeacherQuery> queries,
                                         std::function<void()> wake);

  // Nothing until the teachers have answered; then how long they took, or why they failed.
  std::optional<absl::StatusOr<absl::Duration>> answer() const;

  bool all_taken() const { return next_ == ticket_.sequences.size(); }

  // At most `bytes`. Requires an OK answer. The read lets go of a sequence with its last byte.
  Piece Take(int64_t bytes);

 private:
  StatesRead() = default;

  Reservation on_host_;
  TeacherStore::Ticket ticket_;
  std::shared_future<absl::StatusOr<absl::Duration>> answer_;
  std::vector<ScoredTokens> wanted_;  // Of each sequence, which may hold more.
  size_t next_ = 0;                   // The first sequence that has bytes left,
  int64_t offset_ = 0;                // and the first of those, as if it had a row for every token.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CALLS_STATES_READ_H_
