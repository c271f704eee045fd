// The first step of losses/classes.h. One kernel sums each class in which the teacher has several
// tokens. Another transposes the classes' logits into rows over the student's vocabulary.

#include <array>

#include "lossd/kernels/cuda/block_row.cuh"
#include "lossd/kernels/cuda/launchers.h"

namespace lossd::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTile = 64;

// GatherClassesArgs::Sum by one thread, for four rows, which may reach into the padding.
__device__ void SumShortList(const GatherClassesArgs& args, int64_t row, int list) {
  const auto place = [&](int token) {
    return reinterpret_cast<float4*>(args.logits + token * args.pitch() + row);
  };
  const int begin = args.numbers[list], end = args.numbers[list + 1];
  const ExpSum<float> empty = {args.sharpness};
  std::array sums = {empty, empty, empty, empty};
#pragma unroll 2
  for (int at = begin; at < end; ++at) {
    const int token = args.tokens()[at];
    const float4 four = *place(token);
    const float logits[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i].Add(args.Mapped(logits[i], token), 0);
  }
  const auto logit = [&](int i) { return sums[i].max + AboveBest(sums[i]); };
  *place(args.tokens()[begin]) = {logit(0), logit(1), logit(2), logit(3)};
}

// A long list takes a warp for each row, and the first blocks have those. The short ones' work
// hides their latency.
__global__ void SumListsKernel(const __grid_constant__ GatherClassesArgs args,
                               int64_t long_blocks) {
  const int64_t pitch = args.pitch();
  if (blockIdx.x < long_blocks) {
    static_assert(GatherClassesArgs::kRowMultiple % kWarps == 0);
    const int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
    args.Sum(warp % pitch, warp / pitch, threadIdx.x % kWarpSize, kWarpSize,
             [](const ExpSum<float>& sum) { return MergeLanes(sum, kWarpSize); });
    return;
  }
  const int64_t first = ((blockIdx.x - long_blocks) * kThreads + threadIdx.x) * 4;
  const int64_t list = args.lists.long_count + first / pitch;
  if (list < args.lists.count) SumShortList(args, first % pitch, list);
}

// One block for each tile of made_up. Neighbours share its columns.
__global__ void __launch_bounds__(kThreads)
    TransposeKernel(const __grid_constant__ GatherClassesArgs args, unsigned row_tiles) {
  __shared__ float tile[kTile][kTile + 1];  // [column][row]
  const Matrix& out = args.made_up;
  const int64_t first_row = blockIdx.x % row_tiles * kTile;
  const int64_t first_col = blockIdx.x / row_tiles * kTile;

  constexpr int kFours = kTile / 4, kStep = kThreads / kFours;
  const int row = threadIdx.x % kFours * 4;
  int32_t sources[kTile / kStep];
  float4 fours[kTile / kStep];
#pragma unroll
  for (int i = 0; i < kTile / kStep; ++i) {
    sources[i] = args.sources[min(first_col + i * kStep + threadIdx.x / kFours, out.cols - 1)];
    fours[i] = __ldcs(reinterpret_cast<const float4*>(args.LogitsOf(sources[i]) +
                                                      min(first_row + row, args.pitch() - 4)));
  }
#pragma unroll
  for (int i = 0; i < kTile / kStep; ++i) {
    const float logits[] = {fours[i].x, fours[i].y, fours[i].z, fours[i].w};
#pragma unroll
    for (int j = 0; j < 4; ++j)
      tile[i * kStep + threadIdx.x / kFours][row + j] = args.ClassLogit(logits[j], sources[i]);
  }
  __syncthreads();  // The tile is whole.

  const int col = threadIdx.x % kTile;
  if (first_col + col >= out.cols) return;
  float* const corner = static_cast<float*>(out.data) + first_row * out.pitch() + first_col;
#pragma unroll
  for (int at = threadIdx.x / kTile; at < kTile; at += kThreads / kTile) {
    if (first_row + at < out.rows) __stcs(corner + at * out.pitch() + col, tile[col][at]);
  }
}

}  // namespace

cudaError_t GatherClasses(const GatherClassesArgs& args, cudaStream_t stream) {
  const int short_count = args.lists.count - args.lists.long_count;
  const int64_t long_blocks = args.lists.long_count * args.pitch() / kWarps;
  const int64_t blocks = long_blocks + CeilDiv(short_count * args.pitch() / 4, kThreads);
  if (blocks > 0) SumListsKernel<<<blocks, kThreads, 0, stream>>>(args, long_blocks);
  const int64_t row_tiles = CeilDiv(args.made_up.rows, kTile);
  TransposeKernel<<<row_tiles * CeilDiv(args.made_up.cols, kTile), kThreads, 0, stream>>>(
      args, row_tiles);
  return cudaGetLastError();
}

}  // namespace lossd::kernels
