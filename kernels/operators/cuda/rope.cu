// Blocks along x take one token each. A thread takes the same item of both halves of a few heads,
// which share its cos and sin.

#include "lossd/kernels/cuda/handles.h"
#include "lossd/kernels/operators/cuda/team.cuh"
#include "lossd/kernels/operators/formulas/layers.h"

namespace lossd::operators::gpu {
namespace {

constexpr int kThreads = 256;  // At most.
constexpr int kHeads = 4;      // On an H200, 1% to 5% faster than 1 or 2.

constexpr unsigned GroupsOf(unsigned heads) { return (heads + kHeads - 1) / kHeads; }

// Streaming, where the access is wide enough for it.
template <typename Access>
__device__ void Store(const View& view, int64_t i, const typename Access::Floats& values) {
  if constexpr (Access::kWidth > 1) {
    Access::template Write<true>(view, i, values);
  } else {
    Access::Write(view, i, values);
  }
}

template <typename Access>
__global__ void __launch_bounds__(kThreads) RopeKernel(const __grid_constant__ RopeLaunch args) {
  const unsigned items = args.half / Access::kWidth;  // In half a head.
  const unsigned place = blockIdx.y * blockDim.x + threadIdx.x;
  const int item = place % items;
  const unsigned group = place / items;
  const bool is_query = group < GroupsOf(args.q_heads);
  const int first = (is_query ? group : group - GroupsOf(args.q_heads)) * kHeads;
  const int heads = (is_query ? args.q_heads : args.k_heads) - first;
  if (heads <= 0) return;
  const int batch = blockIdx.x / args.positions, position = blockIdx.x % args.positions;

  const View x = (is_query ? args.q : args.k).At(batch, position, first);
  const View y = (is_query ? args.q_out : args.k_out).At(batch, position, first);
  typename Access::Raw raw1[kHeads], raw2[kHeads];
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    if (head >= heads) continue;
    raw1[head] = Access::Load(x, Index<Access>(x, head, item));
    raw2[head] = Access::Load(x, Index<Access>(x, head, items + item));
  }
  const auto cos = Access::Read(args.cos.At(batch, position), item);
  const auto sin = Access::Read(args.sin.At(batch, position), item);
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    if (head >= heads) continue;
    auto x1 = Access::Widen(x, raw1[head]), x2 = Access::Widen(x, raw2[head]);
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) {
      const std::array<float, 2> rotated = Rotate(x1[i], x2[i], cos[i], args.direction * sin[i]);
      x1[i] = rotated[0];
      x2[i] = rotated[1];
    }
    Store<Access>(y, Index<Access>(y, head, item), x1);
    Store<Access>(y, Index<Access>(y, head, items + item), x2);
  }
}

template <typename Packs>
bool AllowsPacks(const RopeLaunch& args) {
  bool allows =
      args.half % Packs::kWidth == 0 && Packs::CanLoad(args.q.view) && Packs::CanLoad(args.k.view);
  for (const HeadsView& heads : {args.q, args.k, args.cos, args.sin, args.q_out, args.k_out}) {
    allows &= Packs::CanReadOrWrite(heads.view) &&
              (heads.batch_stride | heads.position_stride | heads.view.stride) % Packs::kWidth == 0;
  }
  return allows;
}

template <typename Access>
void Launch(cudaStream_t stream, const RopeLaunch& args) {
  const int items =
      (GroupsOf(args.q_heads) + GroupsOf(args.k_heads)) * (args.half / Access::kWidth);
  const int blocks = CeilDiv(items, kThreads);
  RopeKernel<Access><<<dim3(args.batch * args.positions, blocks),
                       RoundUp(CeilDiv(items, blocks), kWarpSize), 0, stream>>>(args);
}

}  // namespace

absl::Status Run(cudaStream_t stream, const RopeLaunch& launch) {
  WithPacks(launch.q.view.dtype, [&](auto packs) {
    using Packs = decltype(packs);
    AllowsPacks<Packs>(launch) ? Launch<Packs>(stream, launch) : Launch<Singles>(stream, launch);
  });
  return kernels::ToStatus(cudaGetLastError(), "launching RoPE");
}

}  // namespace lossd::operators::gpu
