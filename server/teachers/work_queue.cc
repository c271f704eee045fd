#include "lossd/server/teachers/work_queue.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "lossd/server/base/limits.h"

namespace lossd::server {

Sequence::List* WorkQueue::ListOf(Sequence::Stage stage) {
  if (stage == Sequence::Stage::kAwaited) return &awaited_;
  return stage == Sequence::Stage::kPrefetched ? &prefetched_ : nullptr;
}

void WorkQueue::Add(Sequence& sequence, Sequence::Stage stage) {
  const bool again = sequence.stage == Sequence::Stage::kRunning;
  Remove(sequence);
  Sequence::List& list = *ListOf(sequence.stage = stage);
  sequence.in_queue = list.insert(again ? list.begin() : list.end(), &sequence);
  queued_tokens_ += sequence.length();
}

void WorkQueue::Remove(Sequence& sequence) {
  Sequence::List* list = ListOf(sequence.stage);
  if (list == nullptr) return;
  list->erase(sequence.in_queue);
  queued_tokens_ -= sequence.length();
  sequence.stage = Sequence::Stage::kNew;
}

Sequence* WorkQueue::front() const {
  if (!awaited_.empty()) return awaited_.front();
  return prefetched_.empty() ? nullptr : prefetched_.front();
}

void WorkQueue::Assign(const SequencePtr& sequence, Worker& worker) {
  Remove(*sequence);
  sequence->stage = Sequence::Stage::kRunning;
  if (worker.held.empty()) worker.active_at = absl::Now();
  worker.held.insert(sequence);
}

void WorkQueue::Dispatch(StateCache& cache) {
  const auto asks = [](const Worker* worker) { return !worker->pulls.empty(); };
  const auto idle = [&](const Worker* worker) { return asks(worker) && worker->held.empty(); };
  while (front() != nullptr) {
    auto chosen = std::ranges::find_if(workers_, idle);
    if (chosen == workers_.end()) chosen = std::ranges::find_if(workers_, asks);
    if (chosen == workers_.end()) return;
    Worker& worker = **chosen;
    const int64_t share = kernels::CeilDiv(
        queued_tokens_, std::max<int64_t>(std::ranges::count_if(workers_, idle), 1));
    const int64_t most = std::min(worker.pulls.front(), kMostTokensInWork);
    worker.pulls.pop_front();
    std::vector<Tokens>& work = worker.outbox.emplace_back();
    for (int64_t tokens = 0; front() != nullptr && tokens < share;) {
      tokens += front()->length();
      if (tokens > most && !work.empty()) break;
      work.push_back(front()->lesson.tokens);
      Assign(cache.Find(front()->lesson), worker);
    }
    workers_.splice(workers_.end(), workers_, chosen);
    worker.wake();
  }
}

int WorkQueue::CountPulling() const {
  return static_cast<int>(std::ranges::count_if(workers_, &Worker::has_pulled));
}

}  // namespace lossd::server
