#ifndef LOSSD_SERVER_TEACHERS_WORK_QUEUE_H_
#define LOSSD_SERVER_TEACHERS_WORK_QUEUE_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <set>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "lossd/server/teachers/state_cache.h"

namespace lossd::server {

// One teacher's sequences that are still to be run, and the workers that take them. Not
// thread-safe.
class WorkQueue {
 public:
  struct Worker {
    std::function<void()> wake;
    bool has_pulled = false;
    std::deque<int64_t> pulls;               // The most tokens for each.
    std::deque<std::vector<Tokens>> outbox;  // Answers to pulls, not yet sent.
    std::set<SequencePtr> held;
    absl::Time active_at;
    absl::Status status;  // Why it must go.
  };

  // Queues a sequence that is new or was running, or moves a prefetched one up.
  void Add(Sequence& sequence, Sequence::Stage stage);

  // Does nothing if it is not queued.
  void Remove(Sequence& sequence);

  // The next to run, or null.
  Sequence* front() const;

  // Answers what pulls it can. Idle workers get equal parts, so that all work on a lone call.
  void Dispatch(StateCache& cache);

  // Makes a new or queued sequence that worker's.
  void Assign(const SequencePtr& sequence, Worker& worker);

  void Join(Worker& worker) { workers_.push_back(&worker); }
  void Leave(Worker& worker) { workers_.remove(&worker); }
  const std::list<Worker*>& workers() const { return workers_; }
  int CountPulling() const;

  int64_t queued_tokens() const { return queued_tokens_; }

 private:
  Sequence::List* ListOf(Sequence::Stage stage);

  Sequence::List awaited_;
  Sequence::List prefetched_;
  int64_t queued_tokens_ = 0;
  std::list<Worker*> workers_;  // The last to have had work comes last.
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_TEACHERS_WORK_QUEUE_H_
