#ifndef LOSSD_SERVER_TEACHERS_STATE_CACHE_H_
#define LOSSD_SERVER_TEACHERS_STATE_CACHE_H_

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "lossd/server/base/memory_budget.h"
#include "lossd/server/base/shares.h"
#include "lossd/server/teachers/teacher.h"

namespace lossd::server {

// A call's wait for its sequences.
struct Waiter {
  int64_t missing = 0;
  std::function<void(absl::Status)> done;  // Called once; it must not block.
};

// A query and, once they have come, its hidden states. Holding it keeps it in memory.
struct Sequence {
  enum class Stage : uint8_t { kNew, kPrefetched, kAwaited, kRunning, kReady };
  using List = std::list<Sequence*>;

  Reservation reservation;
  TeacherQuery query;
  // [scored, hidden]. Only the worker that runs it writes this, and nobody once it is ready.
  std::shared_ptr<char[]> states;

  Reservation of_quota;  // If it is stored.

  // The rest is under the lock of the TeacherStore.
  Stage stage = Stage::kNew;
  int attempts = 0;
  std::vector<std::weak_ptr<Waiter>> waiters;
  std::string payer;  // The tenant against whose share of the cache it counts.
  Shares::Part part;
  List::iterator in_cache;  // Unless it is stored.
  std::string queued_for;   // A tenant. These two hold while it is prefetched or awaited.
  List::iterator in_queue;

  int64_t length() const { return query.length(); }
  int64_t state_bytes() const { return query.state_bytes(); }

  // The states of `count` tokens in a row, which must be scored.
  std::string_view StatesOf(int64_t token, int64_t count) const;
};

using SequencePtr = std::shared_ptr<Sequence>;

// Stored sequences by their tokens. A key points into its entry.
using StoredStates = absl::flat_hash_map<absl::Span<const int32_t>, SequencePtr>;

// Host memory for sequences, within a budget, and those of them that a worker can make again, by
// their queries. Room is made at the cost of the tenant that has most. Not thread-safe.
class StateCache {
 public:
  using Key = std::tuple<const Teacher*, absl::Span<const int32_t>, absl::Span<const int32_t>>;
  static Key KeyOf(const TeacherQuery& query) {
    return {query.teacher.get(), query.tokens, query.scored.bounds()};
  }

  explicit StateCache(MemoryBudget& budget) : budget_(budget) {}

  // What an entry takes of the budget.
  static int64_t Bytes(const TeacherQuery& query);

  // Null if there is none.
  SequencePtr Find(const TeacherQuery& query) const;

  // Whether there is no entry for the query, but one with the states of all its tokens.
  bool HasOnlyWhole(const TeacherQuery& query) const;

  // Makes an entry the most recently used. One that tenants share counts against whichever has
  // less.
  void Use(Sequence& sequence, const std::string& tenant);

  // A sequence that counts against the tenant, and is no entry. Null if the budget has no room.
  SequencePtr Allocate(TeacherQuery query, const std::string& tenant);

  // Makes it an entry, where there is none for its query.
  void Add(const SequencePtr& sequence);

  // What to evict so that the tenant may have `bytes` more: the entry that has gone longest unused,
  // of those that only the cache holds. It is the entry of a tenant that would still have more, or
  // else the tenant's own. It is anybody's only if the tenant would then have no more entries than
  // the `call_bytes` that a single call needs. Null if there is none.
  SequencePtr Victim(const std::string& tenant, int64_t bytes, int64_t call_bytes);

  // Does nothing if it has been removed before.
  void Remove(const SequencePtr& sequence);

  std::vector<SequencePtr> AllOf(const Teacher& teacher) const;

 private:
  struct Account {
    Sequence::List by_use;  // The most recently used comes last.
    int64_t bytes = 0;      // Of those.
  };

  void Link(Sequence& sequence);
  void Unlink(Sequence& sequence);
  SequencePtr OldestUnused(Sequence::List& by_use);

  MemoryBudget& budget_;
  Shares shares_;
  absl::flat_hash_map<Key, SequencePtr> entries_;  // A key points into its entry.
  std::map<std::string, Account> accounts_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TEACHERS_STATE_CACHE_H_
