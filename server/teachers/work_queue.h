#ifndef LOSSD_SERVER_TEACHERS_WORK_QUEUE_H_
#define LOSSD_SERVER_TEACHERS_WORK_QUEUE_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "lossd/server/base/fair_order.h"
#include "lossd/server/teachers/state_cache.h"

namespace lossd::server {

// One teacher's sequences that are still to be run, and the workers that take them. Tenants get
// equal numbers of tokens, and of each one's, what its calls wait for goes first. Not thread-safe.
class WorkQueue {
 public:
  // By tokens, and of equal ones the whole sequence first.
  struct ByQuery {
    using is_transparent = void;
    static auto KeyOf(const TeacherQuery& it) { return std::tie(it.tokens, it.scored.bounds()); }
    static auto KeyOf(const SequencePtr& it) { return KeyOf(it->query); }
    bool operator()(const auto& a, const auto& b) const { return KeyOf(a) < KeyOf(b); }
  };

  struct Worker {
    std::function<void()> wake;
    bool has_pulled = false;
    std::deque<int64_t> pulls;                     // The most tokens for each.
    std::deque<std::vector<TeacherQuery>> outbox;  // Answers to pulls, not yet sent.
    std::set<SequencePtr, ByQuery> held;
    absl::Time active_at;
    absl::Status status;  // Why it must go.
  };

  // Queues a new sequence for the tenant. Moves one that is queued, if it would then run sooner.
  void Ask(Sequence& sequence, Sequence::Stage stage, const std::string& tenant);

  // Queues one that was running, and that calls wait for, at the front.
  void Return(Sequence& sequence);

  // Does nothing if it is not queued.
  void Remove(Sequence& sequence);

  // The next to run, or null.
  Sequence* front() const;

  // Answers what pulls it can. Idle workers get equal parts, so that all work on a lone call.
  void Dispatch(const StateCache& cache);

  // Makes a new or queued sequence that worker's.
  void Assign(const SequencePtr& sequence, Worker& worker);

  void Join(Worker& worker) { workers_.push_back(&worker); }
  void Leave(Worker& worker) { workers_.remove(&worker); }
  const std::list<Worker*>& workers() const { return workers_; }
  int CountPulling() const;

  int64_t queued_tokens() const { return queued_tokens_; }

 private:
  struct Lists {
    Sequence::List awaited;
    Sequence::List prefetched;
  };

  // Null unless the stage is one of the queue's.
  Sequence::List* ListOf(Sequence::Stage stage, const std::string& tenant);

  std::map<std::string, Lists> lists_;  // By tenant.
  FairOrder order_;
  int64_t queued_tokens_ = 0;
  std::list<Worker*> workers_;  // The last to have had work comes last.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TEACHERS_WORK_QUEUE_H_
