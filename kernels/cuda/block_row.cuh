// The Row of losses/row.h on the GPU: a block's threads over consecutive columns, which are either
// a whole row in global memory or a cluster member's part of one in shared memory.

#ifndef LOSSD_KERNELS_CUDA_BLOCK_ROW_CUH_
#define LOSSD_KERNELS_CUDA_BLOCK_ROW_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstring>

#include "lossd/kernels/losses/reductions.h"
#include "lossd/kernels/losses/row.h"

namespace lossd::kernels {

inline constexpr int kWarpSize = 32;

// Room for any accumulator.
struct alignas(16) Partial {
  float fields[8];

  template <typename Accumulator>
  __device__ Accumulator& As() {
    static_assert(sizeof(Accumulator) <= sizeof(fields));
    return *reinterpret_cast<Accumulator*>(fields);
  }
};

// Merges over each group of `width` lanes, a power of two. Every lane ends with the same bits.
template <typename Accumulator>
__device__ __forceinline__ Accumulator MergeLanes(Accumulator mine, int width) {
  constexpr int kFields = sizeof(Accumulator) / sizeof(float);
  for (int distance = 1; distance < width; distance *= 2) {
    Accumulator other = mine;
    float* fields = reinterpret_cast<float*>(&other);
#pragma unroll
    for (int i = 0; i < kFields; ++i) fields[i] = __shfl_xor_sync(~0u, fields[i], distance);
    mine.Merge(other);
  }
  return mine;
}

// `Team::Merge(accumulator)` merges over all the threads that share the row. `Team::MergeLast` need
// give the result only to the first of them.
//
// A thread visits the same columns in every pass, so passes need no barrier between them.
template <int kThreads, bool kHasTeacher, typename Team>
class BlockRow {
 public:
  // The block's columns are [first, first + count), both multiples of 8. `student` and `teacher`
  // point at the first of them. The rows of G begin at column `origin`.
  __device__ BlockRow(const ScoreArgs& args, int64_t row, int first, int count, float* student,
                      float* teacher, Team& team, int origin = 0)
      : args_(args),
        row_(row),
        first_(first),
        origin_(origin),
        count_(count),
        live_(max(0, min(count, args.vocab - first))),
        student_(student),
        teacher_(teacher),
        team_(team) {}

  template <Writes kWrites, typename Fn>
  __device__ __forceinline__ void Visit(Fn fn) {
    Walk<kWrites>(fn, [](int, float4) {}, [](int, float) {});
  }

  template <Writes kWrites, typename Accumulator, typename Fn>
  __device__ __forceinline__ Accumulator Reduce(Accumulator mine, Fn fn) {
    Visit<kWrites>([&](Column<float>& column) { fn(mine, column); });
    return team_.Merge(mine);
  }

  template <typename Fn>
  __device__ __forceinline__ float Write(Fn fn, bool sums_to_zero) {
    const float share = sums_to_zero ? 0 : 1;
    if (args_.grad_dtype == DType::kFloat32) return Total(WriteAs<float>(fn, share));
    return Total(args_.grad_dtype == DType::kBFloat16 ? WriteAs<__nv_bfloat16>(fn, share)
                                                      : WriteAs<__half>(fn, share));
  }

  __device__ __forceinline__ float WriteSplit(float scale) {
    return WriteSplitOf([&](const Column<float>& column) { return column.student * scale; });
  }

  // Stores fn(column). The row's count must have been zeroed.
  template <typename Fn>
  __device__ __forceinline__ float WriteSplitOf(Fn fn) {
    float tail = 0;
    const SplitRows rows = {args_.grad, args_.stride};
    uint8_t* const out = rows.tail(row_) + first_;
    const auto list_if_large = [&](int at, float& value) {
      if (!(Abs(value) > kLargestFp8)) return;
      const int place = atomicAdd(rows.count(row_), 1);
      if (place < rows.capacity()) rows.large(row_)[place] = {first_ + at, value};
      value = 0;
    };
    const auto four = [&](int at, float4 v) {
      if (Max(Max(Abs(v.x), Abs(v.y)), Max(Abs(v.z), Abs(v.w))) > kLargestFp8) {
        list_if_large(at, v.x);
        list_if_large(at + 1, v.y);
        list_if_large(at + 2, v.z);
        list_if_large(at + 3, v.w);
      }
      tail += (v.x + v.y) + (v.z + v.w);
      *reinterpret_cast<uint32_t*>(out + at) = __nv_fp8x4_e4m3(v).__x;
    };
    const auto one = [&](int at, float value) {
      list_if_large(at, value);
      tail += value;
      out[at] = __nv_fp8_e4m3(value).__x;
    };
    Walk<Writes::kNothing>([&](Column<float>& column) { column.student = fn(column); }, four, one);
    for (int at = live_ + threadIdx.x; at < count_; at += kThreads) out[at] = 0;
    return -Total(tail);
  }

 private:
  __device__ __forceinline__ float Total(float mine) {
    return team_.MergeLast(Sums<float, 1>{{mine}}).values[0];
  }

  // Each returns the four as they were rounded.
  static __device__ float4 Store(float* out, float4 values) {
    return *reinterpret_cast<float4*>(out) = values;
  }

  template <typename Pair>
  static __device__ float4 StorePairs(void* out, Pair low, Pair high) {
    uint2 bits;
    memcpy(&bits.x, &low, sizeof(low));
    memcpy(&bits.y, &high, sizeof(high));
    *static_cast<uint2*>(out) = bits;
    return {__low2float(low), __high2float(low), __low2float(high), __high2float(high)};
  }

  static __device__ float4 Store(__nv_bfloat16* out, float4 v) {
    return StorePairs(out, __floats2bfloat162_rn(v.x, v.y), __floats2bfloat162_rn(v.z, v.w));
  }

  static __device__ float4 Store(__half* out, float4 v) {
    return StorePairs(out, __floats2half2_rn(v.x, v.y), __floats2half2_rn(v.z, v.w));
  }

  // Returns the sum of what this thread has stored, less that share of what it was given.
  template <typename T, typename Fn>
  __device__ __forceinline__ float WriteAs(Fn fn, float share) {
    T* const out = static_cast<T*>(args_.grad) + row_ * args_.stride + (first_ - origin_);
    float excess = 0;
    const auto four = [&](int at, float4 v) {
      const float4 r = Store(out + at, v);
      excess +=
          (r.x - share * v.x) + (r.y - share * v.y) + (r.z - share * v.z) + (r.w - share * v.w);
    };
    const auto one = [&](int at, float value) {
      const T rounded = static_cast<T>(value);
      out[at] = rounded;
      excess += static_cast<float>(rounded) - share * value;
    };
    Walk<Writes::kNothing>([&](Column<float>& column) { column.student = fn(column); }, four, one);
    for (int at = live_ + threadIdx.x; at < count_; at += kThreads) out[at] = static_cast<T>(0.f);
    return excess;
  }

  // Calls fn on each of this thread's columns, four at a time and then the last few singly, and
  // hands the student slots, as fn left them, to `four` or `one`.
  template <Writes kWrites, typename Fn, typename Four, typename One>
  __device__ __forceinline__ void Walk(Fn fn, Four four, One one) {
    const auto visit = [&](int at, float index, float& student, float& teacher) {
      Column<float> column = {first_ + at, index, student, teacher};
      fn(column);
      student = column.student;
      teacher = column.teacher;
    };
    const int whole = live_ / 4 * 4;
    float index = static_cast<float>(first_ + 4 * static_cast<int>(threadIdx.x));
#pragma unroll 2
    for (int at = 4 * threadIdx.x; at < whole; at += 4 * kThreads, index += 4 * kThreads) {
      float4 s = *reinterpret_cast<const float4*>(student_ + at);
      float4 t = kHasTeacher ? *reinterpret_cast<const float4*>(teacher_ + at) : float4{};
      visit(at, index, s.x, t.x);
      visit(at + 1, index + 1, s.y, t.y);
      visit(at + 2, index + 2, s.z, t.z);
      visit(at + 3, index + 3, s.w, t.w);
      if constexpr (kWrites == Writes::kStudent) Store(student_ + at, s);
      if constexpr (kWrites == Writes::kTeacher) Store(teacher_ + at, t);
      four(at, s);
    }
    if (const int at = whole + threadIdx.x; at < live_) {
      float s = student_[at];
      float t = kHasTeacher ? teacher_[at] : 0;
      visit(at, static_cast<float>(first_ + at), s, t);
      if constexpr (kWrites == Writes::kStudent) student_[at] = s;
      if constexpr (kWrites == Writes::kTeacher) teacher_[at] = t;
      one(at, s);
    }
  }

  const ScoreArgs& args_;
  int64_t row_;
  int first_;
  int origin_;
  int count_;
  int live_;  // Of the block's columns, those inside the vocabulary.
  float* student_;
  float* teacher_;
  Team& team_;
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_BLOCK_ROW_CUH_
