#ifndef LOSSD_KERNELS_SERIAL_QUEUE_H_
#define LOSSD_KERNELS_SERIAL_QUEUE_H_

#include <deque>
#include <thread>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"

namespace lossd::kernels {

// A thread that runs tasks in the order they were posted. Its destructor runs those that are left.
class SerialQueue {
 public:
  SerialQueue() : thread_([this] { Loop(); }) {}

  ~SerialQueue() {
    Post(nullptr);
    thread_.join();
  }

  void Post(absl::AnyInvocable<void() &&> task) ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::MutexLock lock(mu_);
    tasks_.push_back(std::move(task));
    posted_.Signal();
  }

 private:
  absl::AnyInvocable<void() &&> Next() ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::MutexLock lock(mu_);
    while (tasks_.empty()) posted_.Wait(&mu_);
    auto task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  void Loop() {
    while (auto task = Next()) std::move(task)();
  }

  absl::Mutex mu_;
  absl::CondVar posted_;
  std::deque<absl::AnyInvocable<void() &&>> tasks_ ABSL_GUARDED_BY(mu_);
  std::thread thread_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_SERIAL_QUEUE_H_
