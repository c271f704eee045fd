#include "lossd/kernels/cpu/cpu_queue.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "absl/strings/str_format.h"
#include "lossd/kernels/cpu/across_tokenizers.h"
#include "lossd/kernels/cpu/convert.h"
#include "lossd/kernels/cpu/gemm.h"
#include "lossd/kernels/cpu/score.h"
#include "lossd/kernels/cpu/split_gemm.h"
#include "lossd/kernels/cpu/teacher_rows.h"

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

class CpuQueue final : public Queue {
 public:
  const DeviceTraits& traits() const override { return traits_; }

  absl::Status Upload(void* device, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, static_cast<std::byte*>(device));
    return absl::OkStatus();
  }

  absl::Status Download(std::span<const Copy> copies,
                        absl::FunctionRef<absl::Status()> meanwhile) override {
    for (const auto& [from, to] : copies) {
      std::copy_n(static_cast<const std::byte*>(from), to.size(), to.begin());
    }
    return meanwhile();
  }

  absl::Status RunOperators(absl::FunctionRef<absl::Status(operators::Device)> work) override {
    return work(operators::Device::Cpu());
  }

  absl::Status Zero(void* device, int64_t bytes) override {
    std::memset(device, 0, bytes);
    return absl::OkStatus();
  }

  absl::Status CopyMatrix(const Matrix& from, const Matrix& to) override {
    for (int64_t row = 0; row < from.rows; ++row) {
      std::memcpy(to.Rows(row, 1).data, from.Rows(row, 1).data, from.row_bytes());
    }
    return absl::OkStatus();
  }

  absl::Status Gemm(const GemmArgs& args) override {
    return args.split ? CpuSplitGemm(args) : CpuGemm(args);
  }

  absl::Status Score(const RowFunction& function, const ScoreArgs& args) override {
    CpuScore(function, args);
    return absl::OkStatus();
  }

  absl::Status Replay(const RowFunction& function, const ReplayArgs& args) override {
    CpuReplay(function, args);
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

  absl::Status GatherClasses(const GatherClassesArgs& args) override {
    CpuGatherClasses(args);
    return absl::OkStatus();
  }

  absl::Status SpreadAndScore(const RowFunction& function, const AcrossArgs& args) override {
    CpuSpreadClasses(function, args);
    return Score(function, args.score);
  }

  absl::Status Report(const ReportArgs& args) override {
    for (int index = 0; index < args.tally_count; ++index) {
      double sum = 0;
      for (int64_t i = 0; i < args.work_rows; ++i) sum += args.rows.Addend(args.tallies[index], i);
      args.WriteTally(index, sum);
    }
    for (int64_t row = 0; row < args.input_rows; ++row) args.WriteRow(row);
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
      if (args.in.data == nullptr) {
        std::ranges::fill(values, 1.f);
      } else {
        ToFloat(args.in.Rows(args.source[row] - args.first, 1).data, out.cols, out.dtype,
                values.data());
      }
      const float factor = args.Factor(row);
      for (float& value : values) value *= factor;
    });
    return absl::OkStatus();
  }

  absl::Status MeanRow(const MeanRowArgs& args) override {
    const Matrix& in = args.in;
    std::vector<float> values(in.cols);
    std::fill_n(args.out, in.cols, 0.f);
    const float share = 1 / static_cast<float>(args.rows());
    for (int64_t index = 0; index < args.rows(); ++index) {
      ToFloat(in.Rows(args.Row(index), 1).data, in.cols, in.dtype, values.data());
      for (int64_t col = 0; col < in.cols; ++col) args.out[col] += share * values[col];
    }
    return absl::OkStatus();
  }

  absl::Status Combine(const CombineArgs& args) override {
    MakeRows(args.out, [&](int64_t row, std::vector<float>& values) {
      std::ranges::fill(values, 0.f);
      for (int64_t i = args.starts[row]; i < args.starts[row + 1]; ++i) {
        const float weight = args.weights[i];
        const float* in = args.in + (i - args.first) * args.out.cols;
        const float excess = args.weights.stats[i].grad_excess;
        for (int64_t col = 0; col < args.out.cols; ++col) {
          values[col] += weight * (in[col] - excess * args.mean_row[col]);
        }
      }
    });
    return absl::OkStatus();
  }

  absl::Status Rescale(const RescaleArgs& args) override {
    const Matrix& out = args.out;
    MakeRows(out, [&](int64_t row, std::vector<float>& values) {
      ToFloat(args.in.Rows(row, 1).data, out.cols, args.in.dtype, values.data());
      const auto* before = static_cast<const float*>(out.Rows(row, 1).data);
      for (int64_t col = 0; col < out.cols; ++col) {
        values[col] = args.Factor() * values[col] + (args.accumulate ? before[col] : 0);
      }
    });
    return absl::OkStatus();
  }

 private:
  const DeviceTraits traits_ = {.description = absl::StrFormat("cpu (%d threads)", CountThreads()),
                                .has_fp8 = true};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Queue>> OpenCpuQueue() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    return absl::FailedPreconditionError("the CPU back end needs a processor with AVX2 and FMA");
  }
#endif
  return std::make_unique<CpuQueue>();
}

}  // namespace lossd::kernels
