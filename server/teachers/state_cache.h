#ifndef LOSSD_SERVER_TEACHERS_STATE_CACHE_H_
#define LOSSD_SERVER_TEACHERS_STATE_CACHE_H_

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "lossd/server/base/memory_budget.h"
#include "lossd/server/teachers/teacher.h"

namespace lossd::server {

// A call's wait for its sequences.
struct Waiter {
  int64_t missing = 0;
  std::function<void(absl::Status)> done;  // Called once; it must not block.
};

// A lesson and, once they have come, its hidden states. Holding it keeps it in memory.
struct Sequence {
  enum class Stage : uint8_t { kNew, kPrefetched, kAwaited, kRunning, kReady };
  using List = std::list<Sequence*>;

  Reservation reservation;
  Lesson lesson;
  // [tokens, hidden]. Only the worker that runs it writes this, and nobody once it is ready.
  std::shared_ptr<char[]> states;

  // The rest is under the lock of the TeacherStore.
  Stage stage = Stage::kNew;
  int attempts = 0;
  std::vector<std::weak_ptr<Waiter>> waiters;
  List::iterator in_cache;
  List::iterator in_queue;  // While it is prefetched or awaited.

  int64_t length() const { return std::ssize(lesson.tokens); }
  int64_t state_bytes() const { return length() * lesson.teacher->row_bytes(); }
};

using SequencePtr = std::shared_ptr<Sequence>;

// Sequences by teacher and tokens, in host memory, within a budget. Not thread-safe.
class StateCache {
 public:
  using Key = std::pair<const Teacher*, absl::Span<const int32_t>>;
  static Key KeyOf(const Lesson& lesson) { return {lesson.teacher.get(), lesson.tokens}; }

  explicit StateCache(MemoryBudget& budget) : budget_(budget) {}

  // What an entry takes of the budget.
  static int64_t Bytes(const Lesson& lesson);

  // Null if there is none. Counts as a use.
  SequencePtr Find(const Lesson& lesson);

  // Adds a lesson that is not there. Null if the budget has no room for it.
  SequencePtr Add(Lesson lesson);

  // The entry that has gone longest unused, of those that only the cache holds. Null if none.
  SequencePtr Victim();

  // Does nothing if it has been removed before.
  void Remove(const SequencePtr& sequence);

  std::vector<SequencePtr> AllOf(const Teacher& teacher) const;

  bool HasRoom(const Lesson& lesson) const;

 private:
  MemoryBudget& budget_;
  absl::flat_hash_map<Key, SequencePtr> entries_;  // A key points into its entry.
  Sequence::List by_use_;                          // The most recently used comes last.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TEACHERS_STATE_CACHE_H_
