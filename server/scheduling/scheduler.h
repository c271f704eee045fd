#ifndef LOSSD_SERVER_SCHEDULING_SCHEDULER_H_
#define LOSSD_SERVER_SCHEDULING_SCHEDULER_H_

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lossd/kernels/api/batch.h"
#include "lossd/kernels/serial_queue.h"
#include "lossd/server/base/fair_order.h"
#include "lossd/server/scheduling/turns.h"

namespace lossd::server {

// Shares the engine equally among tenants, and each one's part among its jobs. These take turns
// chunk by chunk, so a short one passes a long one, and a job that waits for rows or weights takes
// no turn. Two steps are queued on the device at a time: enough to keep it busy, and few enough for
// a newcomer to get in.
//
// Thread-safe. Methods take effect in the order of their calls, and never block.
class Scheduler {
 public:
  using JobPtr = std::shared_ptr<Job>;
  using Target = Turns::Target;

  // Called on the scheduler's or the back end's thread; they must not block.
  struct Events {
    std::function<void()> started;
    std::function<void(int64_t rows)> grad_input_ready;  // The first `rows` are final.
    std::function<void(kernels::LossResult)> reduced;
    std::function<void(absl::Status)> failed;
  };

  explicit Scheduler(Turns& turns) : turns_(turns) {}

  // Waits for the steps on the device. Jobs that are left are dropped.
  ~Scheduler();

  void Start(JobPtr job, Events events);

  // The job's first `rows` input rows are on the device.
  void SetRowsArrived(JobPtr job, int64_t rows);

  // See Turns::Commit. A job that asked for a head gradient must be committed or cancelled.
  void Commit(JobPtr job, Target target, double scale,
              std::optional<std::vector<float>> row_scales);

  // Its target, if it has one, fails. Does nothing to a job that has finished.
  void Cancel(JobPtr job);

  // Calls `done` once all that was committed to `target` before now is in its memory.
  void Settle(Target target, std::function<void(absl::Status)> done);

 private:
  struct Entry {
    JobPtr job;
    std::shared_ptr<const Events> events;
    int64_t rows_arrived = 0;
    bool started = false;
    bool reduced = false;
  };
  using Entries = std::list<Entry>;

  struct Settlement {
    Target target;
    std::function<void(absl::Status)> done;
  };

  // One turn that could be taken now.
  struct Step {
    std::string tenant;
    std::function<void()> take;
  };

  // All of these run on `thread_`.
  void Post(absl::AnyInvocable<void() &&> change);
  void Pump();
  bool TakeStep();

  // Each tenant's come in the order in which it should take them.
  std::vector<Step> Steps(const std::vector<Turns::Backlog>& backlogs);

  // Whether to keep the device's free place for another tenant, who is about to need it.
  bool MustYield(const std::string& tenant) const;

  bool CanSettle(const Settlement& settlement) const;
  void FinishSettlement(const Target& target, const std::string& tenant);
  void AddBacklog(const Turns::Backlog& backlog);
  void StepJob(Entries::iterator entry);
  void ScoreChunk(Entries::iterator entry);
  void Reduce(const JobPtr& job);
  void Fail(Entries::iterator entry, const absl::Status& status);
  void Fence(const std::string& tenant, absl::AnyInvocable<void(absl::Status) &&> done);
  Entries::iterator Find(const JobPtr& job);

  Turns& turns_;
  Entries entries_;  // The next to have a turn comes first.
  std::list<Settlement> settlements_;
  FairOrder order_;
  std::multiset<std::string> in_flight_;  // The tenant of each step.
  bool stopping_ = false;
  kernels::SerialQueue thread_;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_SCHEDULING_SCHEDULER_H_
