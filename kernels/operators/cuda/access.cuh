// How a thread reads and writes a View: in packs of 16 bytes where dtypes and addresses allow, and
// else singly. Loading is apart from widening, so that several loads can be in flight at once.

#ifndef LOSSD_KERNELS_OPERATORS_CUDA_ACCESS_CUH_
#define LOSSD_KERNELS_OPERATORS_CUDA_ACCESS_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "lossd/kernels/operators/launch.h"

namespace lossd::operators::gpu {

// Any dtype at any address.
struct Singles {
  static constexpr int kWidth = 1;
  using Raw = uint32_t;
  using Floats = std::array<float, 1>;

  static __device__ Raw Load(const View& view, int64_t i) {
    return view.dtype == DType::kFloat32 ? reinterpret_cast<const uint32_t*>(view.data)[i]
                                         : reinterpret_cast<const uint16_t*>(view.data)[i];
  }

  static __device__ Floats Widen(const View& view, Raw raw) {
    if (view.dtype == DType::kFloat16) return {__half2float(__ushort_as_half(raw))};
    return {__uint_as_float(view.dtype == DType::kBFloat16 ? raw << 16 : raw)};
  }

  static __device__ Floats Read(const View& view, int64_t i) { return Widen(view, Load(view, i)); }

  static __device__ void Write(const View& view, int64_t i, const Floats& values) {
    if (view.dtype == DType::kFloat32) {
      reinterpret_cast<float*>(view.data)[i] = values[0];
    } else if (view.dtype == DType::kBFloat16) {
      reinterpret_cast<__nv_bfloat16*>(view.data)[i] = __float2bfloat16_rn(values[0]);
    } else {
      reinterpret_cast<__half*>(view.data)[i] = __float2half_rn(values[0]);
    }
  }
};

// Load and Widen take kDType alone; Read and Write take float32 too. Indices count packs.
template <DType kDType>
struct Packs {
  static constexpr int kWidth = 16 / SizeOf(kDType);
  using Raw = uint4;
  using Floats = std::array<float, kWidth>;

  static constexpr bool IsAligned(int64_t address) { return address % 16 == 0; }

  static __host__ __device__ bool CanLoad(const View& view) {
    return view.dtype == kDType && IsAligned(reinterpret_cast<int64_t>(view.data));
  }

  static __host__ __device__ bool CanReadOrWrite(const View& view) {
    return (view.dtype == kDType || view.dtype == DType::kFloat32) &&
           IsAligned(reinterpret_cast<int64_t>(view.data));
  }

  static __device__ Raw Load(const View& view, int64_t i) {
    __builtin_assume(__isGlobal(view.data));
    return reinterpret_cast<const uint4*>(view.data)[i];
  }

  static __device__ Floats Widen(const View&, Raw raw) {
    const uint32_t words[4] = {raw.x, raw.y, raw.z, raw.w};
    Floats values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kDType == DType::kFloat32) {
        values[i] = __uint_as_float(words[i]);
      } else if constexpr (kDType == DType::kBFloat16) {
        values[2 * i] = __uint_as_float(words[i] << 16);
        values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000);
      } else {
        values[2 * i] = __half2float(__ushort_as_half(words[i]));
        values[2 * i + 1] = __half2float(__ushort_as_half(words[i] >> 16));
      }
    }
    return values;
  }

  static __device__ Floats Read(const View& view, int64_t i) {
    if (view.dtype != DType::kFloat32) return Widen(view, Load(view, i));
    Floats values;
#pragma unroll
    for (int at = 0; at < kWidth; at += 4) {
      const float4 four = reinterpret_cast<const float4*>(view.data)[i * (kWidth / 4) + at / 4];
      memcpy(&values[at], &four, sizeof(four));
    }
    return values;
  }

  // kStreaming marks the lines as the first to leave the cache.
  template <bool kStreaming = false>
  static __device__ void Write(const View& view, int64_t i, const Floats& values) {
    const auto store = [&](int64_t at, uint4 raw) {
      uint4* to = reinterpret_cast<uint4*>(view.data) + at;
      kStreaming ? __stcs(to, raw) : __stwb(to, raw);
    };
    if constexpr (kDType != DType::kFloat32) {
      if (view.dtype == kDType) {
        const auto pair = [&](int at) { return RoundPair(values[at], values[at + 1]); };
        return store(i, {pair(0), pair(2), pair(4), pair(6)});
      }
    }
#pragma unroll
    for (int at = 0; at < kWidth; at += 4) {
      const auto bits = [&](int j) { return __float_as_uint(values[at + j]); };
      store(i * (kWidth / 4) + at / 4, {bits(0), bits(1), bits(2), bits(3)});
    }
  }

 private:
  static __device__ uint32_t RoundPair(float low, float high) {
    uint32_t bits;
    if constexpr (kDType == DType::kBFloat16) {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
      memcpy(&bits, &pair, sizeof(bits));
    } else {
      const __half2 pair = __floats2half2_rn(low, high);
      memcpy(&bits, &pair, sizeof(bits));
    }
    return bits;
  }
};

// Where a row's item is, in items.
template <typename Access>
__device__ int64_t Index(const View& view, int64_t row, int64_t item) {
  return row * (static_cast<uint64_t>(view.stride) / Access::kWidth) + item;
}

// Calls fn with the Packs of a dtype.
template <typename Fn>
auto WithPacks(DType dtype, Fn fn) {
  if (dtype == DType::kBFloat16) return fn(Packs<DType::kBFloat16>{});
  return dtype == DType::kFloat16 ? fn(Packs<DType::kFloat16>{}) : fn(Packs<DType::kFloat32>{});
}

// Whether every row of the `loaded` views suits Packs::Load, and of the others Read and Write.
template <typename Packs>
bool RowsAllow(Packs, std::span<const View> loaded, std::span<const View> others) {
  const auto in_step = [](const View& view) { return view.stride % Packs::kWidth == 0; };
  return std::ranges::all_of(loaded, Packs::CanLoad) && std::ranges::all_of(loaded, in_step) &&
         std::ranges::all_of(others, Packs::CanReadOrWrite) && std::ranges::all_of(others, in_step);
}

}  // namespace lossd::operators::gpu

#endif  // LOSSD_KERNELS_OPERATORS_CUDA_ACCESS_CUH_
