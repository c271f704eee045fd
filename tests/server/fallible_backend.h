#ifndef LOSSD_TESTS_SERVER_FALLIBLE_BACKEND_H_
#define LOSSD_TESTS_SERVER_FALLIBLE_BACKEND_H_

#include <atomic>
#include <deque>
#include <future>
#include <memory>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "lossd/kernels/backend.h"

namespace lossd::server {

// The CPU back end, which counts what it holds and does, and fails when it is told to.
class FallibleBackend final : public kernels::Backend {
 public:
  // For good, as after an illegal address on a GPU.
  void FailAtNextStep() { fail_at_next_step_ = true; }

  // 1 for the next; 0 for none.
  void RefuseAllocation(int number) { allocations_to_refusal_ = number; }

  // While this is set, a step ends only by EndStep.
  void HoldSteps(bool hold) { holds_steps_ = hold; }

  // Ends the oldest, and waits for its callback. False if there is none.
  bool EndStep() {
    absl::ReleasableMutexLock lock(mu_);
    if (held_.empty()) return false;
    auto done = std::move(held_.front());
    held_.pop_front();
    lock.Release();
    std::promise<void> ended;
    const std::future<void> future = ended.get_future();
    inner_->WhenDone(
        [done = std::move(done), ended = std::move(ended)](absl::Status status) mutable {
          std::move(done)(std::move(status));
          ended.set_value();
        });
    future.wait();
    return true;
  }

  int64_t allocated_bytes() const { return allocated_bytes_; }
  int64_t fences() const { return fences_; }

  absl::Status health() const override {
    return failed_ ? absl::UnavailableError("the device has failed") : absl::OkStatus();
  }

  absl::StatusOr<kernels::Buffer> Allocate(int64_t bytes) override {
    if (--allocations_to_refusal_ == 0) return absl::ResourceExhaustedError("the device is full");
    absl::StatusOr<kernels::Buffer> buffer = inner_->Allocate(bytes);
    if (!buffer.ok()) return buffer;
    allocated_bytes_ += bytes;
    return kernels::Buffer(buffer->release(),
                           [this, bytes, free = buffer->get_deleter()](std::byte* data) {
                             free(data);
                             allocated_bytes_ -= bytes;
                           });
  }

  absl::Status Copy(const kernels::Matrix& from, const kernels::Matrix& to) override {
    return inner_->Copy(from, to);
  }

  void WhenDone(absl::AnyInvocable<void(absl::Status) &&> done) override {
    ++fences_;
    if (holds_steps_) {
      const absl::MutexLock lock(mu_);
      return held_.push_back(std::move(done));
    }
    if (fail_at_next_step_) failed_ = true;  // As on a GPU, a failure shows only afterwards.
    inner_->WhenDone([this, done = std::move(done)](absl::Status status) mutable {
      status.Update(health());
      std::move(done)(std::move(status));
    });
  }

  absl::Status Write(void* to, const absl::Cord& bytes) override {
    return failed_ ? health() : inner_->Write(to, bytes);
  }

  absl::StatusOr<absl::Cord> Read(const void* from, int64_t bytes) override {
    if (failed_) return health();
    return inner_->Read(from, bytes);
  }

  kernels::Queue& queue() const override { return inner_->queue(); }
  int64_t memory_bytes() const override { return inner_->memory_bytes(); }
  absl::Status RunOperators(absl::FunctionRef<absl::Status(operators::Device)> work) override {
    return inner_->RunOperators(work);
  }

 private:
  const std::unique_ptr<kernels::Backend> inner_ = kernels::OpenBackend({"cpu"}).value();
  std::atomic<bool> fail_at_next_step_ = false;
  std::atomic<bool> holds_steps_ = false;
  absl::Mutex mu_;
  std::deque<absl::AnyInvocable<void(absl::Status) &&>> held_ ABSL_GUARDED_BY(mu_);
  std::atomic<bool> failed_ = false;
  std::atomic<int64_t> allocations_to_refusal_ = 0;
  std::atomic<int64_t> allocated_bytes_ = 0;
  std::atomic<int64_t> fences_ = 0;
};

}  // namespace lossd::server

#endif  // LOSSD_TESTS_SERVER_FALLIBLE_BACKEND_H_
