#include "lossd/server/scheduling/scheduler.h"

#include <algorithm>
#include <future>
#include <utility>

#include "lossd/kernels/cpu/cpu_backend.h"

namespace lossd::server {
namespace {

constexpr int kStepsInFlight = 2;

// A pass reads and writes a whole accumulator, so while other work waits, contributions are held
// back to share one: until they fill an efficient GEMM, or have kept their memory for long.
constexpr int64_t kBacklogRows = 8192;
constexpr int64_t kBacklogSteps = 32;

bool HasChunks(const Job& job) {
  return job.has_chunks_to_score() || job.has_chunks_to_recompute();
}

}  // namespace

Scheduler::~Scheduler() {
  std::promise<void> drained;
  const std::future<void> future = drained.get_future();
  thread_.Post([&] {
    stopping_ = true;
    turns_.WhenDone(
        [drained = std::move(drained)](const absl::Status&) mutable { drained.set_value(); });
  });
  future.wait();
}

void Scheduler::Post(absl::AnyInvocable<void() &&> change) {
  thread_.Post([this, change = std::move(change)]() mutable {
    if (stopping_) return;
    kernels::FitThreadsToHost();
    std::exchange(change, nullptr)();
    Pump();
  });
}

Scheduler::Entries::iterator Scheduler::Find(const JobPtr& job) {
  return std::ranges::find(entries_, job, &Entry::job);
}

void Scheduler::Start(JobPtr job, Events events) {
  Post([this, job = std::move(job), events = std::make_shared<const Events>(std::move(events))] {
    entries_.push_back({job, events});
  });
}

void Scheduler::SetRowsArrived(JobPtr job, int64_t rows) {
  Post([this, job = std::move(job), rows] {
    if (const auto entry = Find(job); entry != entries_.end()) entry->rows_arrived = rows;
  });
}

void Scheduler::Commit(JobPtr job, Target target, double scale,
                       std::optional<std::vector<float>> row_scales) {
  Post([this, job = std::move(job), target = std::move(target), scale,
        row_scales = std::move(row_scales)] {
    const absl::Status status = turns_.Commit(*job, target, scale, row_scales);
    const auto entry = Find(job);
    if (entry == entries_.end()) {
      turns_.Abandon(*job, absl::FailedPreconditionError("a contribution to the sum failed"));
    } else if (!status.ok()) {
      Fail(entry, status);
    }
  });
}

void Scheduler::Cancel(JobPtr job) {
  Post([this, job = std::move(job)] {
    if (const auto entry = Find(job); entry != entries_.end()) entries_.erase(entry);
    turns_.Abandon(*job, absl::CancelledError("the call was cancelled"));
  });
}

void Scheduler::Settle(Target target, std::function<void(absl::Status)> done) {
  Post([this, settlement = Settlement{std::move(target), std::move(done)}] {
    settlements_.push_back(settlement);
  });
}

void Scheduler::Pump() {
  while (steps_in_flight_ < kStepsInFlight &&
         (StepSettlement() || StepBacklog(/*only_if_due=*/true) || StepJob() ||
          StepBacklog(/*only_if_due=*/false))) {
  }
  std::erase_if(entries_, [](const Entry& entry) {
    const Job& job = *entry.job;
    return entry.reduced && !HasChunks(job) && (!job.shapes().wanted.head() || job.target());
  });
}

// Ends a step: `done` runs when the device has finished it, and then the next step may be queued.
void Scheduler::Fence(absl::AnyInvocable<void(absl::Status) &&> done) {
  ++steps_in_flight_;
  turns_.WhenDone([this, done = std::move(done)](absl::Status status) mutable {
    if (done) std::exchange(done, nullptr)(std::move(status));
    Post([this] { --steps_in_flight_; });
  });
}

bool Scheduler::StepSettlement() {
  const auto ready = std::ranges::find_if(settlements_, [&](const Settlement& settlement) {
    return std::ranges::none_of(entries_, [&](const Entry& entry) {
      return entry.job->target() == settlement.target && HasChunks(*entry.job);
    });
  });
  if (ready == settlements_.end()) return false;
  const absl::Status queued = turns_.Settle(ready->target);
  Fence([queued, done = std::move(ready->done)](absl::Status status) {
    status.Update(queued);
    done(std::move(status));
  });
  settlements_.erase(ready);
  return true;
}

bool Scheduler::StepBacklog(bool only_if_due) {
  for (const Turns::Backlog& backlog : turns_.Backlogs()) {
    if (only_if_due && backlog.rows <= kBacklogRows && backlog.age < kBacklogSteps) continue;
    // A sum that is awaited is added up when it is whole, so its bits do not depend on timing.
    if (std::ranges::count(settlements_, backlog.target, &Settlement::target) > 0) continue;
    turns_.AddBacklog(backlog.target);
    Fence(nullptr);
    return true;
  }
  return false;
}

bool Scheduler::StepJob() {
  const auto entry = std::ranges::find_if(entries_, [](const Entry& entry) {
    const Job& job = *entry.job;
    return job.has_chunks_to_score() ? job.rows_needed() <= entry.rows_arrived
                                     : job.has_chunks_to_recompute();
  });
  if (entry == entries_.end()) return false;
  entries_.splice(entries_.end(), entries_, entry);
  if (entry->job->has_chunks_to_score()) {
    ScoreChunk(entry);
    return true;
  }
  if (const absl::Status status = turns_.RecomputeChunk(entry->job); !status.ok()) {
    Fail(entry, status);
  }
  Fence(nullptr);
  return true;
}

void Scheduler::ScoreChunk(Entries::iterator entry) {
  if (!std::exchange(entry->started, true)) entry->events->started();
  const JobPtr job = entry->job;
  if (const absl::Status status = turns_.ScoreChunk(job); !status.ok()) {
    Fail(entry, status);
    Fence(nullptr);
    return;
  }
  Fence([this, job, events = entry->events, rows = job->grad_input_rows(),
         last = !job->has_chunks_to_score()](const absl::Status& status) {
    if (!status.ok()) {
      Post([this, job, status] {
        if (const auto entry = Find(job); entry != entries_.end()) Fail(entry, status);
      });
      return;
    }
    events->grad_input_ready(rows);
    if (last) Post([this, job] { Reduce(job); });
  });
}

void Scheduler::Reduce(const JobPtr& job) {
  const auto entry = Find(job);
  if (entry == entries_.end()) return;
  absl::StatusOr<kernels::LossResult> result = turns_.Reduce(job);
  if (!result.ok()) {
    Fail(entry, result.status());
    return;
  }
  entry->reduced = true;
  entry->events->reduced(*std::move(result));
  if (job->weights_known_early()) return;
  Fence([events = entry->events, rows = job->grad_input_rows()](const absl::Status& status) {
    status.ok() ? events->grad_input_ready(rows) : events->failed(status);
  });
}

void Scheduler::Fail(Entries::iterator entry, const absl::Status& status) {
  turns_.Abandon(*entry->job, status);
  entry->events->failed(status);
  entries_.erase(entry);
}

}  // namespace lossd::server
