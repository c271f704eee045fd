#ifndef LOSSD_TESTS_SERVER_FALLIBLE_BACKEND_H_
#define LOSSD_TESTS_SERVER_FALLIBLE_BACKEND_H_

#include <atomic>
#include <memory>
#include <string>
#include <utility>

#include "lossd/kernels/backend.h"

namespace lossd::server {

// The CPU back end, which counts what it holds and does, and fails when it is told to.
class FallibleBackend final : public kernels::Backend {
 public:
  // For good, as after an illegal address on a GPU.
  void FailAtNextGemm() { fail_at_next_gemm_ = true; }

  // 1 for the next; 0 for none.
  void RefuseAllocation(int number) { allocations_to_refusal_ = number; }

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

  absl::Status Gemm(const kernels::GemmArgs& args) override {
    if (fail_at_next_gemm_) failed_ = true;
    return inner_->Gemm(args);  // As on a GPU, the failure shows only later.
  }

  void WhenDone(absl::AnyInvocable<void(absl::Status) &&> done) override {
    ++fences_;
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

  std::string description() const override { return inner_->description(); }
  int64_t memory_bytes() const override { return inner_->memory_bytes(); }
  int64_t peak_bytes() const override { return inner_->peak_bytes(); }
  absl::Status RunOperators(absl::FunctionRef<absl::Status(operators::Device)> work) override {
    return inner_->RunOperators(work);
  }
  absl::Status Zero(void* device, int64_t bytes) override { return inner_->Zero(device, bytes); }
  absl::Status Score(const kernels::RowFunction& function,
                     const kernels::ScoreArgs& args) override {
    return inner_->Score(function, args);
  }
  absl::Status Normalize(const kernels::NormalizeArgs& args) override {
    return inner_->Normalize(args);
  }
  absl::Status SpreadTail(const kernels::SpreadTailArgs& args) override {
    return inner_->SpreadTail(args);
  }
  absl::Status FindPeak(const kernels::PeakArgs& args) override { return inner_->FindPeak(args); }
  absl::Status Gather(const kernels::GatherArgs& args) override { return inner_->Gather(args); }
  absl::Status Combine(const kernels::CombineArgs& args) override { return inner_->Combine(args); }

 private:
  const std::unique_ptr<kernels::Backend> inner_ = kernels::OpenBackend({"cpu"}).value();
  std::atomic<bool> fail_at_next_gemm_ = false;
  std::atomic<bool> failed_ = false;
  std::atomic<int64_t> allocations_to_refusal_ = 0;
  std::atomic<int64_t> allocated_bytes_ = 0;
  std::atomic<int64_t> fences_ = 0;
};

}  // namespace lossd::server

#endif  // LOSSD_TESTS_SERVER_FALLIBLE_BACKEND_H_
