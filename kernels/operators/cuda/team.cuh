// The Team of formulas/cell.h on the GPU: a block of whole warps.

#ifndef LOSSD_KERNELS_OPERATORS_CUDA_TEAM_CUH_
#define LOSSD_KERNELS_OPERATORS_CUDA_TEAM_CUH_

#include <array>
#include <cstdint>
#include <type_traits>

#include "lossd/kernels/cuda/block_row.cuh"
#include "lossd/kernels/operators/cuda/access.cuh"
#include "lossd/kernels/operators/formulas/cell.h"

namespace lossd::operators::gpu {

using kernels::kWarpSize;

inline constexpr int kMaxThreads = 1024;

// Merges over a block whose size is a power of two. Every thread ends with the same bits, and sees
// what the others wrote before.
template <typename Accumulator>
__device__ __forceinline__ Accumulator MergeBlock(Accumulator mine) {
  __shared__ kernels::Partial of_warps[kMaxThreads / kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  mine = kernels::MergeLanes(mine, kWarpSize);
  __syncthreads();  // The previous merge's partials have been read.
  if (lane == 0) of_warps[threadIdx.x / kWarpSize].As<Accumulator>() = mine;
  __syncthreads();  // Every warp's partial is written.
  return kernels::MergeLanes(of_warps[lane & (warps - 1)].As<Accumulator>(), warps);
}

// What needs no particular dtype.
struct Block {
  static __device__ bool leads() { return threadIdx.x == 0; }
  static __device__ float Get(const View& view, int64_t i) { return Singles::Read(view, i)[0]; }
  static __device__ void Set(const View& view, int64_t i, float value) {
    Singles::Write(view, i, {value});
  }

  template <typename Fn>
  static __device__ double Total(int64_t count, Fn fn) {
    __shared__ double of_warps[kMaxThreads / kWarpSize];
    const auto over_warp = [](double sum) {
      for (int gap = 1; gap < kWarpSize; gap *= 2) sum += __shfl_xor_sync(~0u, sum, gap);
      return sum;
    };
    double sum = 0;
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) sum += fn(i);
    sum = over_warp(sum);
    __syncthreads();  // The previous total's partials have been read.
    if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = sum;
    __syncthreads();  // Every warp's partial is written.
    return over_warp(threadIdx.x < blockDim.x / kWarpSize ? of_warps[threadIdx.x] : 0);
  }
};

// A sweep takes single columns up to the first aligned one, then packs, then the rest singly. So an
// odd row length costs nothing. Tensors that are out of step with each other go singly throughout.
template <typename Packs>
class Team : public Block {
 public:
  // A kFirst sweep keeps its first `capacity` packs in `kept`, which is shared memory.
  __device__ Team(uint4* kept, int capacity) : kept_(kept), capacity_(capacity) {}

  template <Pass kPass, size_t kIn, size_t kOut, typename Accumulator, typename Fn>
  __device__ __forceinline__ Accumulator Sweep(Views<kIn> in, Views<kOut> out, int count,
                                               Accumulator mine, Fn fn) {
    const View& lead = kIn > 0 ? in[0] : out[0];
    int head = min(count, static_cast<int>(-reinterpret_cast<uintptr_t>(lead.data) % 16 /
                                           (16 / Packs::kWidth)));
    bool in_step = true;
    Views<kIn> packed_in;
    Views<kOut> packed_out;
#pragma unroll
    for (int i = 0; i != kIn; ++i) in_step &= Packs::CanLoad(packed_in[i] = in[i].Skip(head));
#pragma unroll
    for (int i = 0; i != kOut; ++i) {
      in_step &= Packs::CanReadOrWrite(packed_out[i] = out[i].Skip(head));
    }
    if (!in_step) head = count;
    const int packs = (count - head) / Packs::kWidth;

    // A thread must meet its columns in rising order, so the singles have their own accumulator.
    Accumulator of_singles = mine;
    const int packed = packs * Packs::kWidth;
    const auto around_packs = [&](int item) { return item < head ? item : item + packed; };
    Walk<Singles, Pass::kOnly>(in, out, count - packed, of_singles, fn, around_packs, 0);
    Walk<Packs, kPass>(packed_in, packed_out, packs, mine, fn, [](int item) { return item; }, head);
    if constexpr (std::is_empty_v<Accumulator>) {
      return mine;
    } else {
      mine.Merge(of_singles);
      return MergeBlock(mine);
    }
  }

 private:
  // The items place(i), for i < end, of Access::kWidth columns each. Item 0 is at column `origin`.
  template <typename Access, Pass kPass, size_t kIn, size_t kOut, typename Accumulator, typename Fn,
            typename Place>
  __device__ __forceinline__ void Walk(const Views<kIn>& in, const Views<kOut>& out, int end,
                                       Accumulator& mine, Fn fn, Place place, int origin) {
    constexpr int kAhead = kIn == 1 || Access::kWidth == 1 ? 4 : 2;
    const int threads = blockDim.x;
    // A second sweep runs backwards, to meet first what is likeliest to be in the cache.
    int step = kAhead * threads;
    int base = threadIdx.x;
    if constexpr (kPass == Pass::kSecond) {
      base += end / step * step;
      step = -step;
    }
#pragma unroll 1
    for (; kPass == Pass::kSecond ? base >= 0 : base < end; base += step) {
      std::array<typename Access::Raw, kIn> raw[kAhead];
#pragma unroll
      for (int ahead = 0; ahead < kAhead; ++ahead) {
        if (base + ahead * threads >= end) continue;
        const int item = place(base + ahead * threads);
        if constexpr (kPass == Pass::kOnly) {
#pragma unroll
          for (int i = 0; i != kIn; ++i) raw[ahead][i] = Access::Load(in[i], item);
        } else {
          const uint4* from = reinterpret_cast<const uint4*>(in[0].data) + item;
          if (kPass == Pass::kFirst) raw[ahead][0] = item < capacity_ ? __ldcs(from) : __ldcg(from);
          if (kPass == Pass::kSecond) raw[ahead][0] = item < capacity_ ? kept_[item] : __ldcs(from);
        }
      }
#pragma unroll
      for (int ahead = 0; ahead < kAhead; ++ahead) {
        if (base + ahead * threads >= end) continue;
        const int item = place(base + ahead * threads);
        // Only this thread reads it again, so no barrier is needed.
        if constexpr (kPass == Pass::kFirst) {
          if (item < capacity_) kept_[item] = raw[ahead][0];
        }
        Apply<Access, kPass>(in, out, raw[ahead], item, origin + item * Access::kWidth, mine, fn);
      }
    }
  }

  template <typename Access, Pass kPass, size_t kIn, size_t kOut, typename Accumulator, typename Fn>
  static __device__ __forceinline__ void Apply(const Views<kIn>& in, const Views<kOut>& out,
                                               const std::array<typename Access::Raw, kIn>& raw,
                                               int item, int first, Accumulator& mine, Fn fn) {
    std::array<typename Access::Floats, kIn> inputs;
    std::array<typename Access::Floats, kOut> outputs;
#pragma unroll
    for (int i = 0; i != kIn; ++i) inputs[i] = Access::Widen(in[i], raw[i]);
#pragma unroll
    for (int lane = 0; lane < Access::kWidth; ++lane) {
      Cell<float, kIn> cell = {first + lane, static_cast<float>(first) + lane};
#pragma unroll
      for (int i = 0; i != kIn; ++i) cell.in[i] = inputs[i][lane];
      const std::array<float, kOut> results = fn(mine, cell);
#pragma unroll
      for (int i = 0; i != kOut; ++i) outputs[i][lane] = results[i];
    }
#pragma unroll
    for (int i = 0; i != kOut; ++i) {
      if (out[i].data == nullptr) continue;
      if constexpr (kPass == Pass::kSecond) {
        Access::template Write<true>(out[i], item, outputs[i]);
      } else {
        Access::Write(out[i], item, outputs[i]);
      }
    }
  }

  uint4* kept_;
  int capacity_;
};

}  // namespace lossd::operators::gpu

#endif  // LOSSD_KERNELS_OPERATORS_CUDA_TEAM_CUH_
