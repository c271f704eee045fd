#include "lossd/server/teachers/work_queue.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "lossd/server/base/limits.h"

namespace lossd::server {

Sequence::List* WorkQueue::ListOf(Sequence::Stage stage, const std::string& tenant) {
  if (stage == Sequence::Stage::kAwaited) return &lists_[tenant].awaited;
  return stage == Sequence::Stage::kPrefetched ? &lists_[tenant].prefetched : nullptr;
}

void WorkQueue::Ask(Sequence& sequence, Sequence::Stage stage, const std::string& tenant) {
  if (sequence.stage > stage) return;
  Sequence::List& list = *ListOf(stage, tenant);
  if (sequence.stage == stage && ListOf(stage, sequence.queued_for)->size() <= list.size() + 1)
    return;
  Remove(sequence);
  sequence.stage = stage;
  sequence.queued_for = tenant;
  sequence.in_queue = list.insert(list.end(), &sequence);
  queued_tokens_ += sequence.length();
}

void WorkQueue::Return(Sequence& sequence) {
  Sequence::List& list = lists_[sequence.queued_for].awaited;
  sequence.stage = Sequence::Stage::kAwaited;
  sequence.in_queue = list.insert(list.begin(), &sequence);
  queued_tokens_ += sequence.length();
}

void WorkQueue::Remove(Sequence& sequence) {
  Sequence::List* list = ListOf(sequence.stage, sequence.queued_for);
  if (list == nullptr) return;
  list->erase(sequence.in_queue);
  queued_tokens_ -= sequence.length();
  sequence.stage = Sequence::Stage::kNew;
}

Sequence* WorkQueue::front() const {
  Sequence* next = nullptr;
  for (const auto& [tenant, lists] : lists_) {
    const Sequence::List& list = lists.awaited.empty() ? lists.prefetched : lists.awaited;
    if (list.empty()) continue;
    if (next == nullptr || order_.Before(tenant, next->queued_for)) next = list.front();
  }
  return next;
}

void WorkQueue::Assign(const SequencePtr& sequence, Worker& worker) {
  Remove(*sequence);
  sequence->stage = Sequence::Stage::kRunning;
  if (worker.held.empty()) worker.active_at = absl::Now();
  worker.held.insert(sequence);
}

void WorkQueue::Dispatch(const StateCache& cache) {
  const auto asks = [](const Worker* worker) { return !worker->pulls.empty(); };
  const auto idle = [&](const Worker* worker) { return asks(worker) && worker->held.empty(); };
  while (front() != nullptr) {
    auto chosen = std::ranges::find_if(workers_, idle);
    if (chosen == workers_.end()) chosen = std::ranges::find_if(workers_, asks);
    if (chosen == workers_.end()) return;
    Worker& worker = **chosen;
    const int64_t share = kernels::CeilDiv(
        queued_tokens_, std::max<int64_t>(std::ranges::count_if(workers_, idle), 1));
    const int64_t most = std::min(worker.pulls.front(), kMaxTokensInWork);
    worker.pulls.pop_front();
    std::vector<TeacherQuery>& work = worker.outbox.emplace_back();
    for (int64_t tokens = 0; front() != nullptr && tokens < share;) {
      const SequencePtr next = cache.Find(front()->query);
      tokens += next->length();
      if (tokens > most && !work.empty()) break;
      work.push_back(next->query);
      order_.Charge(next->queued_for, static_cast<double>(next->length()));
      Assign(next, worker);
    }
    workers_.splice(workers_.end(), workers_, chosen);
    worker.wake();
  }
}

int WorkQueue::CountPulling() const {
  return static_cast<int>(std::ranges::count_if(workers_, &Worker::has_pulled));
}

}  // namespace lossd::server
