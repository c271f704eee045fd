// Checked arguments, as the back ends take them.

#ifndef LOSSD_KERNELS_OPERATORS_LAUNCH_H_
#define LOSSD_KERNELS_OPERATORS_LAUNCH_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "lossd/kernels/matrix.h"
#include "lossd/kernels/operators/losses.h"
#include "lossd/kernels/operators/tensor.h"

namespace lossd::operators {

using kernels::CeilDiv;
using kernels::RoundUp;

// Rows of consecutive elements. Null for a tensor that was left out, and then it stays null.
struct View {
  std::byte* data = nullptr;
  int64_t stride = 0;
  DType dtype = DType::kFloat32;

  constexpr View Skip(int64_t elements) const {
    return {data == nullptr ? nullptr : data + elements * SizeOf(dtype), stride, dtype};
  }
  constexpr View At(int64_t row, int64_t col = 0) const { return Skip(row * stride + col); }
};

template <size_t kCount>
using Views = std::array<View, kCount>;

// What the losses have in common.
struct LossRows {
  int64_t rows = 0;
  int vocab = 0;
  View student;
  View grad;
  const int64_t* labels = nullptr;
  int64_t ignore_index = 0;
  const float* class_weights = nullptr;
  bool needs_class_weight_sum = false;
  const float* upstream = nullptr;
  int64_t upstream_stride = 0;  // From row to row.
  // A mean divides by `terms_per_row` times one of the next two, or if that is negative its total.
  bool is_mean = false;
  double terms_per_row = 1;
  double denominator = -1;
  double label_weight = -1;
  RowLoss* per_row = nullptr;
  LossTotals* totals = nullptr;
};

struct DivergenceLaunch : LossRows {
  View teacher;
  View elements;
  bool upstream_per_element = false;
};

struct CrossEntropyLaunch : LossRows {
  float smoothing = 0;
  float z_loss = 0;
  float softcap = 0;  // 0 for none.
};

enum class Gate : uint8_t { kSilu, kGelu };

// (a, b) to y, or (a, b, grad_y) to (grad_a, grad_b).
template <size_t kIn>
struct GluLaunch {
  Gate gate;
  int64_t rows;
  int64_t cols;
  Views<kIn> in;
  Views<kIn - 1> out;
};

struct DytForwardLaunch {
  int64_t rows;
  int hidden;
  View x, alpha, gamma, beta, y;
};

// Sums over rows are made in two steps: within each group of rows, and then over the groups.
struct DytGroups {
  static constexpr int kMaxGroups = 256;
  static constexpr int kMinRows = 128;
  static constexpr int kColumnsPerAlphaSum = 32;

  int count;
  int alpha_sums;  // The most that a group leaves.
  int hidden;

  constexpr DytGroups(int64_t rows, int64_t hidden)
      : count(std::min(CeilDiv(rows, kMinRows), int64_t{kMaxGroups})),
        alpha_sums(CeilDiv(hidden, kColumnsPerAlphaSum)),
        hidden(hidden) {}

  // The workspace holds the groups' sums for gamma, [count, hidden], then for beta, then for alpha.
  constexpr int64_t beta_offset() const { return int64_t{count} * hidden; }
  constexpr int64_t alpha_offset() const { return 2 * beta_offset(); }
  constexpr int64_t size() const { return alpha_offset() + int64_t{count} * alpha_sums; }
};

struct DytBackwardLaunch {
  int64_t rows;
  int hidden;
  View x, alpha, gamma, grad_y, grad_x, grad_alpha, grad_gamma, grad_beta;
  DytGroups groups;
  float* workspace;
};

// [batch, positions, heads, ...]; the view's own stride is from head to head.
struct HeadsView {
  View view;
  int64_t batch_stride;
  int64_t position_stride;

  constexpr View At(int64_t batch, int64_t position, int64_t head = 0) const {
    return view.At(head, batch * batch_stride + position * position_stride);
  }
};

struct RopeLaunch {
  int batch, positions, q_heads, k_heads, half;
  float direction;  // 1 forward and -1 backward.
  HeadsView q, k, cos, sin, q_out, k_out;
};

namespace cpu {

void Run(const DivergenceLaunch& launch, const Measure& measure);
void Run(const CrossEntropyLaunch& launch);
void Run(const GluLaunch<2>& launch);
void Run(const GluLaunch<3>& launch);
void Run(const DytForwardLaunch& launch);
void Run(const DytBackwardLaunch& launch);
void Run(const RopeLaunch& launch);

}  // namespace cpu

namespace gpu {

absl::Status Run(CUstream_st* stream, const DivergenceLaunch& launch, const Measure& measure);
absl::Status Run(CUstream_st* stream, const CrossEntropyLaunch& launch);
absl::Status Run(CUstream_st* stream, const GluLaunch<2>& launch);
absl::Status Run(CUstream_st* stream, const GluLaunch<3>& launch);
absl::Status Run(CUstream_st* stream, const DytForwardLaunch& launch);
absl::Status Run(CUstream_st* stream, const DytBackwardLaunch& launch);
absl::Status Run(CUstream_st* stream, const RopeLaunch& launch);

// Copies labels to the host. It is the only one that waits for the stream.
absl::Status Run(CUstream_st* stream, std::span<const int64_t> from, int64_t* to_host);

}  // namespace gpu

template <typename... Args>
absl::Status RunOnGpu([[maybe_unused]] Device device, [[maybe_unused]] const Args&... args) {
#ifdef LOSSD_WITH_CUDA
  return gpu::Run(device.stream, args...);
#else
  return absl::FailedPreconditionError("this build of lossd has no CUDA back end");
#endif
}

template <typename... Args>
absl::Status RunOn(Device device, const Args&... args) {
  if (device.is_cuda) return RunOnGpu(device, args...);
  cpu::Run(args...);
  return absl::OkStatus();
}

}  // namespace lossd::operators

#endif  // LOSSD_KERNELS_OPERATORS_LAUNCH_H_
