#include "lossd/kernels/cuda/handles.h"
#include "lossd/kernels/operators/cuda/access.cuh"
#include "lossd/kernels/operators/formulas/layers.h"

namespace lossd::operators::gpu {
namespace {

constexpr int kThreads = 256;

// Each block takes kAhead * kThreads of a row's items.
template <typename Access, Gate kGate, size_t kIn, int kAhead>
__global__ void __launch_bounds__(kThreads)
    GluKernel(const GluLaunch<kIn> args, int64_t items, unsigned blocks_per_row) {
  const int64_t row = blockIdx.x / blocks_per_row;
  const int64_t first = int64_t{blockIdx.x % blocks_per_row} * kAhead * kThreads + threadIdx.x;
  typename Access::Raw raw[kAhead][kIn];
#pragma unroll
  for (int ahead = 0; ahead < kAhead; ++ahead) {
    const int64_t item = first + ahead * kThreads;
    if (item >= items) continue;
#pragma unroll
    for (int i = 0; i < kIn; ++i) {
      raw[ahead][i] = Access::Load(args.in[i], Index<Access>(args.in[i], row, item));
    }
  }
#pragma unroll
  for (int ahead = 0; ahead < kAhead; ++ahead) {
    const int64_t item = first + ahead * kThreads;
    if (item >= items) continue;
    typename Access::Floats values[kIn];
#pragma unroll
    for (int i = 0; i < kIn; ++i) values[i] = Access::Widen(args.in[i], raw[ahead][i]);
#pragma unroll
    for (int lane = 0; lane < Access::kWidth; ++lane) {
      std::array<float, kIn> in;
      for (int i = 0; i < kIn; ++i) in[i] = values[i][lane];
      const std::array<float, kIn - 1> out = GluFormula<kGate>{}(in);
      for (int i = 0; i < kIn - 1; ++i) values[i][lane] = out[i];
    }
#pragma unroll
    for (int i = 0; i < kIn - 1; ++i) {
      Access::Write(args.out[i], Index<Access>(args.out[i], row, item), values[i]);
    }
  }
}

// Takes as many of the columns as fill whole items, and leaves the rest in `args`.
template <typename Access, int kAhead, size_t kIn>
void Launch(cudaStream_t stream, GluLaunch<kIn>& args) {
  const int64_t items = args.cols / Access::kWidth;
  if (items == 0) return;
  const int64_t blocks = CeilDiv(items, kAhead * kThreads);
  const auto kernel = args.gate == Gate::kSilu ? GluKernel<Access, Gate::kSilu, kIn, kAhead>
                                               : GluKernel<Access, Gate::kGelu, kIn, kAhead>;
  kernel<<<args.rows * blocks, kThreads, 0, stream>>>(args, items, blocks);
  args.cols -= items * Access::kWidth;
  for (View& view : args.in) view = view.Skip(items * Access::kWidth);
  for (View& view : args.out) view = view.Skip(items * Access::kWidth);
}

template <size_t kIn>
absl::Status RunGlu(cudaStream_t stream, GluLaunch<kIn> args) {
  WithPacks(args.in[0].dtype, [&](auto packs) {
    if (RowsAllow(packs, args.in, args.out)) Launch<decltype(packs), 1>(stream, args);
  });
  Launch<Singles, 4>(stream, args);
  return kernels::ToStatus(cudaGetLastError(), "launching a gated unit");
}

}  // namespace

absl::Status Run(cudaStream_t stream, const GluLaunch<2>& launch) { return RunGlu(stream, launch); }
absl::Status Run(cudaStream_t stream, const GluLaunch<3>& launch) { return RunGlu(stream, launch); }

}  // namespace lossd::operators::gpu
