#ifndef LOSSD_SERVER_STATE_STATE_H_
#define LOSSD_SERVER_STATE_STATE_H_

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "lossd/kernels/backend.h"
#include "lossd/server/base/memory_budget.h"
#include "lossd/server/base/options.h"
#include "lossd/server/base/worker_pool.h"
#include "lossd/server/scheduling/scheduler.h"
#include "lossd/server/state/call_registry.h"
#include "lossd/server/stores/accumulator_store.h"
#include "lossd/server/stores/head_store.h"
#include "lossd/server/stores/holds.h"
#include "lossd/server/teachers/teacher_store.h"
#include "lossd/server/tenants/access.h"

namespace lossd::server {

// What one tenant can name. A request is handed its own tenant's and no other.
struct Tenant {
  Tenant(std::string name, kernels::Backend& backend, MemoryBudget& resident, MemoryBudget& host);

  const std::string name;
  MemoryBudget quota;
  HeadStore heads;
  AccumulatorStore accumulators;
  CallRegistry calls;
};

// All that the server holds, and nothing of gRPC. Members are thread-safe, and declared so that
// each outlives those that use it.
//
// Device memory is divided once, so that no use can starve another: the workspace; resident heads
// and accumulators; calls, which queue for theirs; and open calls, which wait on a client for as
// long as it likes and so are refused rather than queued. Host memory has two budgets more: the
// teachers' cached states, and all else that grows with what clients send.
class State {
 public:
  static absl::StatusOr<std::unique_ptr<State>> Create(Options options,
                                                       std::unique_ptr<kernels::Backend> backend);

  // A worker may hold the last of a call, which needs the scheduler to end.
  ~State() { workers.WaitUntilIdle(); }

  // Makes the tenant if it is new, and sets its quota; 0 for none.
  Tenant& GetTenant(const std::string& name, int64_t quota_bytes = 0) ABSL_LOCKS_EXCLUDED(mu_);

  // Ends one of `holds`.
  void Release(const Holds::Key& key) ABSL_LOCKS_EXCLUDED(mu_);

  // Returns attempt(), which takes that many `bytes` of the tenant's quota and, if it is
  // `on_device`, of `resident`. While it is RESOURCE_EXHAUSTED, frees something abandoned and
  // repeats it.
  template <typename Attempt>
  auto WithRoom(Tenant& tenant, int64_t bytes, bool on_device, Attempt attempt)
      ABSL_LOCKS_EXCLUDED(making_room_) {
    const absl::MutexLock lock(making_room_);
    auto result = attempt();
    while (absl::IsResourceExhausted(result.status()) && MakeRoom(tenant, bytes, on_device)) {
      result = attempt();
    }
    return result;
  }

  // Frees what has outlived its lease.
  void Expire(absl::Time now) ABSL_LOCKS_EXCLUDED(mu_);

  int64_t CountHeads() ABSL_LOCKS_EXCLUDED(mu_);
  int64_t CountAccumulators() ABSL_LOCKS_EXCLUDED(mu_);

  absl::Status CheckNotDraining() const {
    return draining ? absl::UnavailableError("the server is shutting down") : absl::OkStatus();
  }

  // By the use's public name.
  std::map<std::string, const MemoryBudget*> budgets() const {
    return {{"resident", &resident},
            {"calls", &calls},
            {"open_calls", &open_calls},
            {"host", &host},
            {"teacher_cache", &teacher_cache}};
  }

  const Options options;  // With every size filled in.
  const std::unique_ptr<kernels::Backend> backend;
  MemoryBudget resident;
  MemoryBudget calls;
  MemoryBudget open_calls;
  MemoryBudget host;
  MemoryBudget teacher_cache;
  Access access;
  Holds holds;
  std::atomic<bool> draining = false;

 private:
  State(Options options, std::unique_ptr<kernels::Backend> backend, Workspace workspace);

  // Copied out, so that `mu_`, which gRPC's threads take, is never held while waiting for a store.
  std::vector<Tenant*> AllTenants() ABSL_LOCKS_EXCLUDED(mu_);

  // Frees one abandoned thing. False if there is none that could help.
  bool MakeRoom(Tenant& tenant, int64_t bytes, bool on_device) ABSL_LOCKS_EXCLUDED(mu_);

  absl::Mutex making_room_;  // So that nobody takes the room that another has made.
  absl::Mutex mu_;
  std::map<std::string, Tenant> tenants_ ABSL_GUARDED_BY(mu_);

 public:
  TeacherStore teachers;
  Turns turns;
  WorkerPool workers;
  Scheduler scheduler;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_STATE_STATE_H_
