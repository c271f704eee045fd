// A block takes a strip one warp wide, and each of its warps every eighth row. So a thread stays
// with its columns, and holds their parameters and sums in registers.

#include <algorithm>
#include <initializer_list>

#include "lossd/kernels/cuda/handles.h"
#include "lossd/kernels/losses/reductions.h"
#include "lossd/kernels/operators/cuda/team.cuh"
#include "lossd/kernels/operators/formulas/layers.h"

namespace lossd::operators::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kAhead = 4;  // Rows that a thread loads before it uses one.

// A thread's place among the strips, and the groups of `group_rows` rows.
struct Place {
  int item;
  int64_t group;
  int first_row;
  int end_row;

  __device__ Place(unsigned strips, int64_t group_rows, int64_t rows)
      : item(blockIdx.x % strips * kWarpSize + threadIdx.x % kWarpSize),
        group(blockIdx.x / strips),
        first_row(group * group_rows + threadIdx.x / kWarpSize),
        end_row(min(rows, (group + 1) * group_rows)) {}
};

template <typename Access>
__global__ void __launch_bounds__(kThreads, 4)
    ForwardKernel(const DytForwardLaunch args, unsigned strips, int64_t group_rows) {
  using Floats = typename Access::Floats;
  const Place place(strips, group_rows, args.rows);
  if (place.item >= args.hidden / Access::kWidth) return;
  const float alpha = Block::Get(args.alpha, 0);
  const Floats gamma = Access::Read(args.gamma, place.item);
  const Floats beta = args.beta.data != nullptr ? Access::Read(args.beta, place.item) : Floats{};
#pragma unroll 1
  for (int base = place.first_row; base < place.end_row; base += kAhead * kWarps) {
    typename Access::Raw raw[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int row = base + i * kWarps;
      if (row < place.end_row)
        raw[i] = Access::Load(args.x, Index<Access>(args.x, row, place.item));
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int row = base + i * kWarps;
      if (row >= place.end_row) continue;
      Floats values = Access::Widen(args.x, raw[i]);
#pragma unroll
      for (int j = 0; j < Access::kWidth; ++j) values[j] = Dyt(values[j], alpha, gamma[j], beta[j]);
      Access::Write(args.y, Index<Access>(args.y, row, place.item), values);
    }
  }
}

// Adds up the warps' sums for each of the strip's columns, into that part of a row of `hidden`.
template <size_t kWidth>
__device__ void SumOverWarps(const std::array<float, kWidth>& mine, unsigned strips, int hidden,
                             float* row) {
  constexpr int kColumns = kWarpSize * kWidth;
  __shared__ std::array<float, kWidth> of_threads[kThreads];
  __syncthreads();  // The previous sums have been read.
  of_threads[threadIdx.x] = mine;
  __syncthreads();  // Every thread's are written.
  const int col = blockIdx.x % strips * kColumns + threadIdx.x;
  if (threadIdx.x >= kColumns || col >= hidden) return;
  float sum = 0;
  for (int warp = 0; warp < kWarps; ++warp) {
    sum += of_threads[warp * kWarpSize + threadIdx.x / kWidth][threadIdx.x % kWidth];
  }
  row[col] = sum;
}

template <typename Access>
__global__ void __launch_bounds__(kThreads, 3)
    BackwardKernel(const DytBackwardLaunch args, unsigned strips, int64_t group_rows) {
  using Floats = typename Access::Floats;
  const Place place(strips, group_rows, args.rows);
  constexpr int kRows = Access::kWidth == 1 ? kAhead : kAhead / 2;  // Of two tensors each.
  Floats gamma_sums = {};
  Floats beta_sums = {};
  kernels::Sums<float, 1> alpha_sum = {};
  if (place.item < args.hidden / Access::kWidth) {
    const float alpha = Block::Get(args.alpha, 0);
    const Floats gamma = Access::Read(args.gamma, place.item);
#pragma unroll 1
    for (int base = place.first_row; base < place.end_row; base += kRows * kWarps) {
      typename Access::Raw raw_x[kRows], raw_grad_y[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int row = base + i * kWarps;
        if (row >= place.end_row) continue;
        raw_x[i] = Access::Load(args.x, Index<Access>(args.x, row, place.item));
        raw_grad_y[i] = Access::Load(args.grad_y, Index<Access>(args.grad_y, row, place.item));
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int row = base + i * kWarps;
        if (row >= place.end_row) continue;
        Floats values = Access::Widen(args.x, raw_x[i]);
        const Floats grad_y = Access::Widen(args.grad_y, raw_grad_y[i]);
#pragma unroll
        for (int j = 0; j < Access::kWidth; ++j) {
          const auto grad = DytGradients<float>::At(values[j], alpha, gamma[j], grad_y[j]);
          values[j] = grad.x;
          alpha_sum.values[0] += grad.alpha;
          gamma_sums[j] += grad.gamma;
          beta_sums[j] += grad_y[j];
        }
        Access::Write(args.grad_x, Index<Access>(args.grad_x, row, place.item), values);
      }
    }
  }
  float* sums = args.workspace + place.group * args.hidden;
  SumOverWarps(gamma_sums, strips, args.hidden, sums);
  SumOverWarps(beta_sums, strips, args.hidden, sums + args.groups.beta_offset());
  alpha_sum = MergeBlock(alpha_sum);
  if (Block::leads()) args.workspace[args.groups.alpha_offset() + blockIdx.x] = alpha_sum.values[0];
}

// Block 0 adds up alpha's sums. Each other takes 32 columns, and its warps share out the groups.
__global__ void __launch_bounds__(kMaxThreads)
    SumGroupsKernel(const DytBackwardLaunch args, int64_t alpha_sums) {
  if (blockIdx.x == 0) {
    const float* sums = args.workspace + args.groups.alpha_offset();
    const double total = Block::Total(alpha_sums, [&](int64_t i) { return sums[i]; });
    if (Block::leads()) Block::Set(args.grad_alpha, 0, total);
    return;
  }
  __shared__ kernels::Sums<float, 2> of_threads[kWarpSize][kWarpSize + 1];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int first = (blockIdx.x - 1) * kWarpSize;
  kernels::Sums<float, 2> sums = {};
#pragma unroll 4
  for (int64_t group = warp; group < args.groups.count; group += kWarpSize) {
    if (first + lane >= args.hidden) continue;
    const float* at = args.workspace + group * args.hidden + first + lane;
    sums.Merge({at[0], at[args.groups.beta_offset()]});
  }
  of_threads[warp][lane] = sums;
  __syncthreads();  // All are written. From here on a warp has one column.
  sums = kernels::MergeLanes(of_threads[lane][warp], kWarpSize);
  if (lane != 0 || first + warp >= args.hidden) return;
  Block::Set(args.grad_gamma, first + warp, sums.values[0]);
  if (args.grad_beta.data != nullptr) Block::Set(args.grad_beta, first + warp, sums.values[1]);
}

// Calls fn(access, strips), with Packs if every row of every tensor allows.
template <typename Fn>
void WithAccess(int hidden, std::initializer_list<View> loaded, std::initializer_list<View> others,
                Fn fn) {
  WithPacks(loaded.begin()->dtype, [&](auto packs) {
    if (hidden % packs.kWidth == 0 && RowsAllow(packs, loaded, others)) {
      fn(packs, CeilDiv(hidden / packs.kWidth, kWarpSize));
    } else {
      fn(Singles{}, CeilDiv(hidden, kWarpSize));
    }
  });
}

}  // namespace

absl::Status Run(cudaStream_t stream, const DytForwardLaunch& args) {
  constexpr int kGroupRows = 64;
  WithAccess(args.hidden, {args.x}, {args.gamma, args.beta, args.y}, [&](auto access, int strips) {
    ForwardKernel<decltype(access)>
        <<<strips * CeilDiv(args.rows, kGroupRows), kThreads, 0, stream>>>(args, strips,
                                                                           kGroupRows);
  });
  return kernels::ToStatus(cudaGetLastError(), "launching DyT");
}

absl::Status Run(cudaStream_t stream, const DytBackwardLaunch& args) {
  static_assert(DytGroups::kColumnsPerAlphaSum <= kWarpSize);
  int64_t blocks = 0;
  const auto launch = [&](auto access, int64_t strips) {
    blocks = strips * args.groups.count;
    if (blocks == 0) return;
    BackwardKernel<decltype(access)>
        <<<blocks, kThreads, 0, stream>>>(args, strips, CeilDiv(args.rows, args.groups.count));
  };
  WithAccess(args.hidden, {args.x, args.grad_y}, {args.gamma, args.grad_x}, launch);
  SumGroupsKernel<<<1 + CeilDiv(args.hidden, kWarpSize), kMaxThreads, 0, stream>>>(args, blocks);
  return kernels::ToStatus(cudaGetLastError(), "launching DyT");
}

}  // namespace lossd::operators::gpu
