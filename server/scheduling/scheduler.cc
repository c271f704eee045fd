#include "lossd/server/scheduling/scheduler.h"

#include <algorithm>
#include <future>
#include <string_view>
#include <utility>

#include "lossd/kernels/cpu/cpu_backend.h"

namespace lossd::server {
namespace {

constexpr size_t kStepsInFlight = 2;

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
  while (in_flight_.size() < kStepsInFlight && TakeStep()) {
  }
  std::erase_if(entries_, [](const Entry& entry) {
    const Job& job = *entry.job;
    return entry.reduced && !HasChunks(job) && (!job.shapes().wanted.head() || job.target());
  });
}

// Ends a step: `done` runs when the device has finished it, and then the next step may be queued.
void Scheduler::Fence(const std::string& tenant, absl::AnyInvocable<void(absl::Status) &&> done) {
  turns_.WhenDone([this, step = in_flight_.insert(tenant),
                   done = std::move(done)](absl::Status status) mutable {
    if (done) std::exchange(done, nullptr)(std::move(status));
    Post([this, step] { in_flight_.erase(step); });
  });
}

bool Scheduler::TakeStep() {
  const std::vector<Turns::Backlog> backlogs = turns_.Backlogs();
  // One that lacks no GEMM is nobody's turn.
  for (const Settlement& settlement : settlements_) {
    if (std::ranges::count(backlogs, settlement.target, &Turns::Backlog::target) > 0) continue;
    if (!CanSettle(settlement)) continue;
    FinishSettlement(settlement.target, {});
    return true;
  }
  const std::vector<Step> steps = Steps(backlogs);
  if (steps.empty()) return false;
  const Step& step = *std::ranges::min_element(
      steps, [&](const Step& a, const Step& b) { return order_.Before(a.tenant, b.tenant); });
  if (MustYield(step.tenant)) return false;
  step.take();
  return true;
}

std::vector<Scheduler::Step> Scheduler::Steps(const std::vector<Turns::Backlog>& backlogs) {
  std::vector<Step> steps;
  std::vector<Step> due;
  std::vector<Step> if_idle;
  for (const Turns::Backlog& backlog : backlogs) {
    const auto awaited = std::ranges::find(settlements_, backlog.target, &Settlement::target);
    const Step add = {backlog.tenant, [this, &backlog] { AddBacklog(backlog); }};
    if (awaited == settlements_.end()) {
      (backlog.rows > kBacklogRows || backlog.age >= kBacklogSteps ? due : if_idle).push_back(add);
    } else if (CanSettle(*awaited)) {
      // A sum that is awaited is added up when it is whole, so its bits do not depend on timing.
      steps.push_back(
          {backlog.tenant, [this, &backlog] { FinishSettlement(backlog.target, backlog.tenant); }});
    }
  }
  steps.insert(steps.end(), due.begin(), due.end());
  std::set<std::string_view> seen;
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    const Job& job = *entry->job;
    const bool ready = job.has_chunks_to_score() ? job.rows_needed() <= entry->rows_arrived
                                                 : job.has_chunks_to_recompute();
    if (ready && seen.insert(job.tenant()).second) {
      steps.push_back({job.tenant(), [this, entry] { StepJob(entry); }});
    }
  }
  return steps.empty() ? if_idle : steps;
}

// A tenant with one call at a time is away between its steps. Were another to fill both places
// meanwhile, it would get one turn in three.
bool Scheduler::MustYield(const std::string& tenant) const {
  if (in_flight_.contains(tenant) && order_.LeadsARecentTenant(tenant)) return true;
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    const Job& job = *entry.job;
    if (job.tenant() == tenant || job.has_chunks_to_score() || entry.reduced) return false;
    // Its result is nearly there, and would have to wait for the whole of this step.
    return turns_.steps_block() || !job.weights_known_early();
  });
}

bool Scheduler::CanSettle(const Settlement& settlement) const {
  return std::ranges::none_of(entries_, [&](const Entry& entry) {
    return entry.job->target() == settlement.target && HasChunks(*entry.job);
  });
}

void Scheduler::FinishSettlement(const Target& target, const std::string& tenant) {
  const auto settlement = std::ranges::find(settlements_, target, &Settlement::target);
  double cost = 0;
  while (const double pass = turns_.AddBacklog(target)) cost += pass;
  if (cost > 0) order_.Charge(tenant, cost);
  const absl::Status queued = turns_.Settle(target);
  Fence(tenant, [queued, done = std::move(settlement->done)](absl::Status status) {
    status.Update(queued);
    done(std::move(status));
  });
  settlements_.erase(settlement);
}

void Scheduler::AddBacklog(const Turns::Backlog& backlog) {
  order_.Charge(backlog.tenant, turns_.AddBacklog(backlog.target));
  Fence(backlog.tenant, nullptr);
}

void Scheduler::StepJob(Entries::iterator entry) {
  const JobPtr job = entry->job;
  order_.Charge(job->tenant(), job->ChunkCost());
  entries_.splice(entries_.end(), entries_, entry);
  if (job->has_chunks_to_score()) return ScoreChunk(entry);
  if (const absl::Status status = turns_.RecomputeChunk(job); !status.ok()) Fail(entry, status);
  Fence(job->tenant(), nullptr);
}

void Scheduler::ScoreChunk(Entries::iterator entry) {
  if (!std::exchange(entry->started, true)) entry->events->started();
  const JobPtr job = entry->job;
  if (const absl::Status status = turns_.ScoreChunk(job); !status.ok()) {
    Fail(entry, status);
    Fence(job->tenant(), nullptr);
    return;
  }
  Fence(job->tenant(), [this, job, events = entry->events, rows = job->grad_input_rows(),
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
  Fence(job->tenant(),
        [events = entry->events, rows = job->grad_input_rows()](const absl::Status& status) {
          status.ok() ? events->grad_input_ready(rows) : events->failed(status);
        });
}

void Scheduler::Fail(Entries::iterator entry, const absl::Status& status) {
  turns_.Abandon(*entry->job, status);
  entry->events->failed(status);
  entries_.erase(entry);
}

}  // namespace lossd::server
