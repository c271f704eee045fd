#ifndef LOSSD_SERVER_BASE_WORKER_POOL_H_
#define LOSSD_SERVER_BASE_WORKER_POOL_H_

#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"

namespace lossd::server {

using Task = absl::AnyInvocable<void() &&>;

// Threads for the copies and checks that must stay off gRPC's. A task may wait for a copy, but
// never for a client or for another task. The destructor runs the tasks that are left.
class WorkerPool {
 public:
  explicit WorkerPool(int threads);
  ~WorkerPool();

  void Post(Task task) ABSL_LOCKS_EXCLUDED(mu_);

  // Blocks until no task is queued or running. Not for a task to call.
  void WaitUntilIdle() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  Task Next() ABSL_LOCKS_EXCLUDED(mu_);

  absl::Mutex mu_;
  absl::CondVar posted_;
  absl::CondVar idle_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mu_);
  int busy_threads_ ABSL_GUARDED_BY(mu_);
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<std::jthread> threads_;
};

// Runs its tasks on a pool one at a time, in order, so that they share state without a lock.
class Strand : public std::enable_shared_from_this<Strand> {
 public:
  explicit Strand(WorkerPool& pool) : pool_(pool) {}

  void Post(Task task) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  void RunAll() ABSL_LOCKS_EXCLUDED(mu_);

  WorkerPool& pool_;
  absl::Mutex mu_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mu_);
  bool running_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_BASE_WORKER_POOL_H_
