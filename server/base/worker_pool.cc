#include "lossd/server/base/worker_pool.h"

#include <utility>

namespace lossd::server {

WorkerPool::WorkerPool(int threads) : busy_threads_(threads) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this] {
      while (Task task = Next()) std::move(task)();
    });
  }
}

WorkerPool::~WorkerPool() {
  const absl::MutexLock lock(mu_);
  stopping_ = true;
  posted_.SignalAll();
}

void WorkerPool::Post(Task task) {
  const absl::MutexLock lock(mu_);
  tasks_.push_back(std::move(task));
  posted_.Signal();
}

void WorkerPool::WaitUntilIdle() {
  const absl::MutexLock lock(mu_);
  while (busy_threads_ > 0 || !tasks_.empty()) idle_.Wait(&mu_);
}

Task WorkerPool::Next() {
  const absl::MutexLock lock(mu_);
  if (--busy_threads_ == 0) idle_.SignalAll();
  while (tasks_.empty() && !stopping_) posted_.Wait(&mu_);
  if (tasks_.empty()) return nullptr;
  ++busy_threads_;
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

void Strand::Post(Task task) {
  const absl::MutexLock lock(mu_);
  tasks_.push_back(std::move(task));
  if (!std::exchange(running_, true)) pool_.Post([self = shared_from_this()] { self->RunAll(); });
}

// Runs the tasks that are there now, and then goes to the back of the pool's queue if more came.
void Strand::RunAll() {
  std::deque<Task> tasks;
  {
    const absl::MutexLock lock(mu_);
    tasks.swap(tasks_);
  }
  for (Task& task : tasks) std::exchange(task, nullptr)();

  const absl::MutexLock lock(mu_);
  running_ = !tasks_.empty();
  if (running_) pool_.Post([self = shared_from_this()] { self->RunAll(); });
}

}  // namespace lossd::server
