#ifndef LOSSD_BENCH_TIMED_BACKEND_H_
#define LOSSD_BENCH_TIMED_BACKEND_H_

#include <map>
#include <string>
#include <utility>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "lossd/kernels/backend.h"

namespace lossd::bench {

// While it is on, waits for each large operation of another back end and adds up their times.
class TimedBackend final : public kernels::Backend {
 public:
  explicit TimedBackend(kernels::Backend& inner) : inner_(inner) {}

  void TurnOn() { on_ = true; }
  const std::map<std::string, double>& total_ms() const { return total_ms_; }

  absl::Status Gemm(const kernels::GemmArgs& args) override {
    const char* name = args.transpose_a ? "grad_weight" : "grad_input";
    return Timed(args.transpose_b ? "projections" : name, [&] { return inner_.Gemm(args); });
  }
  absl::Status Score(const kernels::RowFunction& function,
                     const kernels::ScoreArgs& args) override {
    return Timed("row_kernel", [&] { return inner_.Score(function, args); });
  }
  absl::Status ProjectAndScore(const kernels::RowFunction& function,
                               const kernels::ProjectArgs& args) override {
    return Timed("projections_and_rows", [&] { return inner_.ProjectAndScore(function, args); });
  }
  absl::Status Gather(const kernels::GatherArgs& args) override {
    return Timed("row_weights", [&] { return inner_.Gather(args); });
  }
  absl::Status Combine(const kernels::CombineArgs& args) override {
    return Timed("row_weights", [&] { return inner_.Combine(args); });
  }

  std::string description() const override { return inner_.description(); }
  int64_t memory_bytes() const override { return inner_.memory_bytes(); }
  int64_t peak_bytes() const override { return inner_.peak_bytes(); }
  bool can_split() const override { return inner_.can_split(); }
  absl::Status health() const override { return inner_.health(); }
  absl::StatusOr<kernels::Buffer> Allocate(int64_t bytes) override {
    return inner_.Allocate(bytes);
  }
  absl::Status Write(void* to, const absl::Cord& bytes) override { return inner_.Write(to, bytes); }
  absl::StatusOr<absl::Cord> Read(const void* from, int64_t bytes) override {
    return inner_.Read(from, bytes);
  }
  absl::Status RunOperators(absl::FunctionRef<absl::Status(operators::Device)> work) override {
    return inner_.RunOperators(work);
  }
  absl::Status Zero(void* device, int64_t bytes) override { return inner_.Zero(device, bytes); }
  absl::Status Normalize(const kernels::NormalizeArgs& args) override {
    return inner_.Normalize(args);
  }
  absl::Status SpreadTail(const kernels::SpreadTailArgs& args) override {
    return inner_.SpreadTail(args);
  }
  absl::Status FindPeak(const kernels::PeakArgs& args) override { return inner_.FindPeak(args); }
  void WhenDone(absl::AnyInvocable<void(absl::Status) &&> done) override {
    inner_.WhenDone(std::move(done));
  }

 private:
  template <typename Launch>
  absl::Status Timed(const std::string& name, Launch launch) {
    if (!on_) return launch();
    const absl::Time start = absl::Now();
    absl::Status status = launch();
    absl::Notification done;
    inner_.WhenDone([&](const absl::Status&) { done.Notify(); });
    done.WaitForNotification();
    total_ms_[name] += absl::ToDoubleMilliseconds(absl::Now() - start);
    return status;
  }

  kernels::Backend& inner_;
  bool on_ = false;
  std::map<std::string, double> total_ms_;
};

}  // namespace lossd::bench

#endif  // LOSSD_BENCH_TIMED_BACKEND_H_
