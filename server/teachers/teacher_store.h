#ifndef LOSSD_SERVER_TEACHERS_TEACHER_STORE_H_
#define LOSSD_SERVER_TEACHERS_TEACHER_STORE_H_

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "lossd/server/base/memory_budget.h"
#include "lossd/server/base/shares.h"
#include "lossd/server/teachers/dropped_teachers.h"
#include "lossd/server/teachers/state_cache.h"
#include "lossd/server/teachers/teacher.h"
#include "lossd/server/teachers/work_queue.h"

namespace lossd::server {

class StatesPut;

// Every tenant's teachers, with their queues and their states. Calls ask for sequences here. A
// TeacherSession answers them, unless a StatesPut has stored them. Thread-safe.
class TeacherStore {
 public:
  struct Listing {
    TeacherPtr teacher;
    int workers = 0;
    int64_t queued_tokens = 0;
    uint64_t incarnation = 0;
  };

  struct Counts {
    int64_t hits = 0;  // Sequences that were asked for, and were there or on their way.
    int64_t misses = 0;
    int64_t tokens = 0;  // Whose states have been delivered.
  };

  // Keeps a call's sequences in memory. Each has at least its query's scored states. Once it is
  // destroyed the wait is off.
  struct Ticket {
    std::vector<SequencePtr> sequences;
    std::shared_ptr<Waiter> waiter;
    Shares::Part in_use;
  };

  explicit TeacherStore(MemoryBudget& budget) : budget_(budget), cache_(budget) {}

  // NOT_FOUND if the name is unknown, and FAILED_PRECONDITION if only the version is.
  absl::StatusOr<TeacherPtr> Find(const std::string& owner, const std::string& name,
                                  const std::optional<std::string>& version)
      ABSL_LOCKS_EXCLUDED(mu_);

  // By name. Of one owner's versions, the first is the one that Find gives by default.
  std::vector<Listing> List() const ABSL_LOCKS_EXCLUDED(mu_);

  std::vector<DroppedTeachers::Version> ListDropped() const ABSL_LOCKS_EXCLUDED(mu_);

  // Returns the number of versions dropped.
  int Drop(const std::string& owner, const std::string& name,
           const std::optional<std::string>& version = {}) ABSL_LOCKS_EXCLUDED(mu_);

  // Calls `done`, which must not block, once every query's states are there or one has failed:
  // perhaps before it returns. RESOURCE_EXHAUSTED if they can never fit; BusyError if not now, or
  // not within the share of the tenant that asks.
  absl::StatusOr<Ticket> Await(const std::string& tenant, std::vector<TeacherQuery> queries,
                               std::function<void(absl::Status)> done) ABSL_LOCKS_EXCLUDED(mu_);

  // Queues, behind what the tenant's calls wait for, as many of the queries as there is room for.
  void Prefetch(const std::string& tenant, std::vector<TeacherQuery> queries)
      ABSL_LOCKS_EXCLUDED(mu_);

  // A client that held it has gone.
  void MarkReleased(const std::string& owner, const std::string& name, const std::string& version)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Drops the owner's teacher that has gone longest unused, of those that are abandoned. False if
  // there is none.
  bool DropAbandoned(const std::string& owner, absl::FunctionRef<bool(const Teacher&)> is_held)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Of the teachers that need a worker and have none: drops those last used before `unused`, and
  // fails the work of those whose last one left before `deserted`.
  void Expire(absl::Time unused, absl::Time deserted) ABSL_LOCKS_EXCLUDED(mu_);

  Counts counts() const ABSL_LOCKS_EXCLUDED(mu_);
  int64_t CountSessions() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  friend class StatesPut;
  friend class TeacherSession;

  struct Entry {
    TeacherPtr teacher;
    uint64_t incarnation = 0;
    WorkQueue queue;
    StoredStates stored;
    int64_t stored_bytes = 0;
    absl::Time added_at;
    absl::Time used_at;
    absl::Time deserted_at = absl::InfinitePast();
    bool left = false;  // By a client, since a call last named it.

    // Of a name's versions, the current one has the least: the newest, those with workers first.
    std::pair<bool, int64_t> rank() const {
      return {queue.CountPulling() == 0, -absl::ToUnixNanos(added_at)};
    }
  };

  // The entry of that owner, name and version, or null.
  Entry* FindVersion(const Teacher& teacher) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // The same if it matches, and null if a new one may be added.
  absl::StatusOr<Entry*> CheckRegister(const Teacher& teacher) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // The same, which is added if it is new.
  absl::StatusOr<Entry*> Register(const TeacherPtr& teacher) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Null once the teacher has been dropped.
  Entry* EntryOf(const Teacher& teacher) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Makes room for a sequence, if need be by evicting others. Null if there is none. See
  // StateCache::Victim for `call_bytes`.
  SequencePtr Allocate(TeacherQuery query, const std::string& tenant, int64_t call_bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // The cache's entry or the stored sequence, or null. Counts as the tenant's use.
  SequencePtr Use(const TeacherQuery& query, const std::string& tenant)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // The cache's entry, which is allocated if it is new.
  SequencePtr FindOrAdd(TeacherQuery query, const std::string& tenant, int64_t call_bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  int64_t StoredBytes() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Fails if a query's teacher is gone or can never answer, or if `bytes` can never be cached.
  absl::Status CheckAnswerable(const std::vector<TeacherQuery>& queries, int64_t bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Widens the queries whose every state is cached, or on its way, so that they are not run again.
  void PreferWhole(std::vector<TeacherQuery>& queries) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Finds or queues the queries, up to the first for which there is no room.
  std::vector<SequencePtr> Ask(const std::string& tenant, std::vector<TeacherQuery> queries,
                               Sequence::Stage stage, int64_t call_bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Tells those who wait for it. Unless `status` is OK, also forgets it.
  void Settle(const SequencePtr& sequence, const absl::Status& status)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  void Erase(const Teacher& teacher) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  MemoryBudget& budget_;
  mutable absl::Mutex mu_;
  Shares in_use_;  // Of the cache, by tickets.
  StateCache cache_ ABSL_GUARDED_BY(mu_);
  std::map<const Teacher*, Entry> entries_ ABSL_GUARDED_BY(mu_);
  std::list<const StatesPut*> puts_ ABSL_GUARDED_BY(mu_);
  DroppedTeachers dropped_ ABSL_GUARDED_BY(mu_);
  Counts counts_ ABSL_GUARDED_BY(mu_);
  int64_t sessions_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TEACHERS_TEACHER_STORE_H_
