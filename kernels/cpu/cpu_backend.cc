#include "lossd/kernels/cpu/cpu_backend.h"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <vector>

#include "absl/strings/str_format.h"
#include "lossd/kernels/cpu/convert.h"
#include "lossd/kernels/cpu/gemm.h"
#include "lossd/kernels/cpu/score.h"
#include "lossd/kernels/cpu/split_gemm.h"
#include "lossd/kernels/cpu/teacher_rows.h"
#include "lossd/kernels/usage.h"

namespace lossd::kernels {
namespace {

// Calls fill(row, values) to make each row of `out` in float32, and rounds it into place.
template <typename Fill>
void MakeRows(const Matrix& out, Fill fill) {
#pragma omp parallel
  {
    std::vector<float> values(out.cols);
#pragma omp for
    for (int64_t row = 0; row < out.rows; ++row) {
      fill(row, values);
      FromFloat(values.data(), out.cols, out.dtype, out.Rows(row, 1).data);
    }
  }
}

int CountThreads() {
  int threads = 0;
#pragma omp parallel reduction(+ : threads)
  ++threads;
  return threads;
}

class CpuBackend final : public Backend {
 public:
  std::string description() const override { return description_; }

  // Half, since the host's memory is shared with the rest of the machine.
  int64_t memory_bytes() const override { return HostMemoryBytes() / 2; }
  int64_t peak_bytes() const override { return usage_.peak(); }
  bool can_split() const override { return true; }
  absl::Status health() const override { return absl::OkStatus(); }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    void* memory = std::aligned_alloc(256, RoundUp(bytes + 1, 256));
    if (memory == nullptr) {
      return absl::ResourceExhaustedError(absl::StrFormat("no memory for %d bytes", bytes));
    }
    usage_.Add(bytes);
    return Buffer(static_cast<std::byte*>(memory), [this, bytes](std::byte* data) {
      std::free(data);
      usage_.Add(-bytes);
    });
  }

  absl::Status Write(void* device, const absl::Cord& bytes) override {
    std::ignore = absl::CopyCordToSpan(bytes, {static_cast<char*>(device), bytes.size()});
    return absl::OkStatus();
  }

  absl::StatusOr<absl::Cord> Read(const void* device, int64_t bytes) override {
    if (bytes == 0) return absl::Cord();
    return absl::Cord(std::string(static_cast<const char*>(device), bytes));
  }

  // On the calling thread alone: there are many callers, and the queue has the other cores.
  absl::Status RunOperators(absl::FunctionRef<absl::Status(operators::Device)> work) override {
    const int threads = omp_get_max_threads();
    omp_set_num_threads(1);
    absl::Status status = work(operators::Device::Cpu());
    omp_set_num_threads(threads);
    return status;
  }

  absl::Status Zero(void* device, int64_t bytes) override {
    std::memset(device, 0, bytes);
    return absl::OkStatus();
  }

  absl::Status Gemm(const GemmArgs& args) override {
    return args.split ? CpuSplitGemm(args) : CpuGemm(args);
  }

  absl::Status Score(const RowFunction& function, const ScoreArgs& args) override {
    CpuScore(function, args);
    return absl::OkStatus();
  }

  absl::Status Normalize(const NormalizeArgs& args) override {
    CpuNormalize(args);
    return absl::OkStatus();
  }

  absl::Status SpreadTail(const SpreadTailArgs& args) override {
    CpuSpreadTail(args);
    return absl::OkStatus();
  }

  absl::Status FindPeak(const PeakArgs& args) override {
    for (int64_t row = 0; row < args.rows; ++row) {
      const float weight = std::abs(args.weights[row]);
      if (weight > *args.peak || std::isnan(weight)) *args.peak = weight;
    }
    return absl::OkStatus();
  }

  absl::Status Gather(const GatherArgs& args) override {
    const Matrix& out = args.out;
    MakeRows(out, [&](int64_t row, std::vector<float>& values) {
      if (args.in == nullptr) {
        std::ranges::fill(values, 1.f);
      } else {
        ToFloat(static_cast<const std::byte*>(args.in) +
                    (args.source[row] - args.first) * out.row_bytes(),
                out.cols, out.dtype, values.data());
      }
      const float factor = args.Factor(row);
      for (float& value : values) value *= factor;
    });
    return absl::OkStatus();
  }

  absl::Status Combine(const CombineArgs& args) override {
    MakeRows(args.out, [&](int64_t row, std::vector<float>& values) {
      std::ranges::fill(values, 0.f);
      for (int64_t i = args.starts[row]; i < args.starts[row + 1]; ++i) {
        const float weight = args.weights[i];
        const float* in = args.in + (i - args.first) * args.out.cols;
        for (int64_t col = 0; col < args.out.cols; ++col) values[col] += weight * in[col];
      }
    });
    return absl::OkStatus();
  }

  void WhenDone(absl::AnyInvocable<void(absl::Status) &&> done) override {
    std::move(done)(absl::OkStatus());
  }

 private:
  const std::string description_ = absl::StrFormat("cpu (%d threads)", CountThreads());
  Usage usage_;
};

}  // namespace

int64_t HostMemoryBytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE);
  // Control groups, versions 2 and 1. The first holds "max" where there is no limit.
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

absl::StatusOr<std::unique_ptr<Backend>> OpenCpuBackend() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    return absl::FailedPreconditionError("the CPU back end needs a processor with AVX2 and FMA");
  }
#endif
  return std::make_unique<CpuBackend>();
}

}  // namespace lossd::kernels
