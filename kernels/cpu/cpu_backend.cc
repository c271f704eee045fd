#include "lossd/kernels/cpu/cpu_backend.h"

#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "lossd/kernels/api/host_limits.h"
#include "lossd/kernels/cpu/cpu_queue.h"

namespace lossd::kernels {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(std::unique_ptr<Queue> queue) : queue_(std::move(queue)) {}

  Queue& queue() const override { return *queue_; }

  // Half, since the host's memory is shared with the rest of the machine.
  int64_t memory_bytes() const override { return HostMemoryBytes() / 2; }
  absl::Status health() const override { return absl::OkStatus(); }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    void* memory = std::aligned_alloc(256, RoundUp(bytes + 1, 256));
    if (memory == nullptr) {
      return absl::ResourceExhaustedError(absl::StrFormat("no memory for %d bytes", bytes));
    }
    return Buffer(static_cast<std::byte*>(memory), [](std::byte* data) { std::free(data); });
  }

  absl::Status Write(void* device, const absl::Cord& bytes) override {
    std::ignore = absl::CopyCordToSpan(bytes, {static_cast<char*>(device), bytes.size()});
    return absl::OkStatus();
  }

  absl::StatusOr<absl::Cord> Read(const void* device, int64_t bytes) override {
    if (bytes == 0) return absl::Cord();
    return absl::Cord(std::string(static_cast<const char*>(device), bytes));
  }

  absl::Status Copy(const Matrix& from, const Matrix& to) override {
    return queue().CopyMatrix(from, to);  // It has no state, so any thread may ask.
  }

  // On the calling thread alone: there are many callers, and the queue has the other cores.
  absl::Status RunOperators(absl::FunctionRef<absl::Status(operators::Device)> work) override {
    const int threads = omp_get_max_threads();
    omp_set_num_threads(1);
    absl::Status status = work(operators::Device::Cpu());
    omp_set_num_threads(threads);
    return status;
  }

  void WhenDone(absl::AnyInvocable<void(absl::Status) &&> done) override {
    std::move(done)(absl::OkStatus());
  }

 private:
  const std::unique_ptr<Queue> queue_;
};

}  // namespace

void FitThreadsToHost() {
  thread_local bool fitted = false;
  if (std::exchange(fitted, true) || std::getenv("OMP_NUM_THREADS") != nullptr) return;
  omp_set_num_threads(static_cast<int>(std::min<int64_t>(omp_get_max_threads(), CpuQuota())));
}

absl::StatusOr<std::unique_ptr<Backend>> OpenCpuBackend() {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Queue> queue, OpenCpuQueue());
  return std::make_unique<CpuBackend>(std::move(queue));
}

}  // namespace lossd::kernels
