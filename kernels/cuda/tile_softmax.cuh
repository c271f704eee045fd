// The epilogues of tile_gemm.cuh. Each applies the head's map to its tile of a row, and does a
// softmax's first pass over it.

#ifndef LOSSD_KERNELS_CUDA_TILE_SOFTMAX_CUH_
#define LOSSD_KERNELS_CUDA_TILE_SOFTMAX_CUH_

#include <cuda_bf16.h>

#include <cfloat>
#include <cstring>

#include "lossd/kernels/cuda/block_row.cuh"
#include "lossd/kernels/cuda/row_fragment.cuh"
#include "lossd/kernels/losses/reductions.h"

namespace lossd::kernels {

// An ExpSum over some columns, with what the entropy and the mean logit need.
struct TileSums {
  ExpSum<float> exp;
  float gap = 0;     // The sum of (z - max) exp((z - max) sharpness).
  float logits = 0;  // The sum of z.
  float excess = 0;  // What rounding has added to G.

  __device__ void Merge(const TileSums& other) {
    const float max = Max(exp.max, other.exp.max);
    const auto moved = [&](const TileSums& part) {
      const float drop = part.exp.max - max;
      const float ratio = Exp(drop, exp.sharpness);
      return ratio * part.gap + ratio * (1 + part.exp.rest) * drop;
    };
    gap = moved(*this) + moved(other);
    logits += other.logits;
    excess += other.excess;
    exp.Merge(other.exp);
  }
};

// Sets the entries whose column passes `test` to `value`.
template <typename Test>
__device__ __forceinline__ void Mask(RowFragment& part, float value, Test test) {
#pragma unroll
  for (int i = 0; i < part.kCount; ++i) {
    if (test(part.first + part.Offset(i), part.z[i])) part.z[i] = value;
  }
}

// Each case has a loop of its own, so that a head pays only for what it has.
//
// kQuickCap takes a usual softcap in five instructions, and is then off by up to 3e-7 of the cap.
// That is too much only between a student and a near teacher.
template <bool kQuickCap = false>
__device__ __forceinline__ void Map(RowFragment& part, const LogitMap& map, int vocab) {
  if (map.is_identity()) return;
  if (map.bias != nullptr) {
#pragma unroll
    for (int i = 0; i < part.kCount; ++i)
      part.z[i] += __ldg(map.bias + min(part.first + part.Offset(i), vocab - 1));
  }
  if (kQuickCap && map.softcap != 0 && map.softcap <= 64) {
    const float factor = 2 * map.scale / map.softcap;
#pragma unroll
    for (int i = 0; i < part.kCount; ++i) {
      float inverse;
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + Exp(part.z[i], factor)));
      part.z[i] = fmaf(-2 * map.softcap, inverse, map.softcap);
    }
    return;
  }
  const auto finish = [&](const LogitMap& rest) {
#pragma unroll
    for (int i = 0; i < part.kCount; ++i) part.z[i] = rest.AfterBias(part.z[i]);
  };
  map.softcap != 0 ? finish(map) : finish({.scale = map.scale});
}

// Turns each entry into exp((z - max) sharpness) slope(z), where max is the tile's. All four
// threads get the sums, which have no slope; `logits` and `excess` are left 0.
template <typename Slope>
__device__ __forceinline__ TileSums Exponentiate(RowFragment& part, float sharpness, Slope slope) {
  Largest<float> largest = {-FLT_MAX};
#pragma unroll
  for (int i = 0; i < part.kCount; ++i) largest.Merge({part.z[i]});
  const float max = MergeLanes(largest, kQuad).value;

  // The maximum's own term stays out of the sum; see ExpSum.
  Sums<float, 3> sums = {};
  auto& [below, ties, gap] = sums.values;
  int argmax = 1 << 24;
#pragma unroll
  for (int i = part.kCount - 1; i >= 0; --i) {
    const float drop = part.z[i] - max;
    const float term = Exp(drop, sharpness);
    part.z[i] = term * slope(part.z[i]);
    gap += term * drop;
    if (drop == 0) {
      argmax = part.Offset(i);
      ties += 1;
    } else {
      below += term;
    }
  }
  sums = MergeLanes(sums, kQuad);
  const float lowest =
      -MergeLanes(Largest<float>{-static_cast<float>(part.first + argmax)}, kQuad).value;
  return {{sharpness, max, lowest, below + Max(ties - 1, 0.f)}, gap};
}

__device__ __forceinline__ TileSums Exponentiate(RowFragment& part, float sharpness) {
  return Exponentiate(part, sharpness, [](float) { return 1.f; });
}

// Writes the entries times `scale` to [rows, stride]. Neighbouring threads trade pairs, so that a
// quad writes whole sectors of 32 bytes. Returns TileSums::excess.
__device__ __forceinline__ float StoreRounded(const RowFragment& part, float scale,
                                              __nv_bfloat16* grad, int stride) {
  Sums<float, 1> excess = {};
  const bool odd = threadIdx.x % 2 == 1;
  __nv_bfloat16* const out = grad + part.row * stride + part.first + (odd ? 6 : 0);
  const int room = part.live ? stride - part.first : 0;
  const auto pair = [&](int i) {
    const __nv_bfloat162 rounded = __floats2bfloat162_rn(part.z[i] * scale, part.z[i + 1] * scale);
    excess.values[0] += fmaf(-part.z[i], scale, __low2float(rounded)) +
                        fmaf(-part.z[i + 1], scale, __high2float(rounded));
    uint32_t bits;
    memcpy(&bits, &rounded, sizeof(bits));
    return bits;
  };
#pragma unroll
  for (int i = 0; i < part.kCount; i += 4) {
    const uint32_t low = pair(i);
    const uint32_t high = pair(i + 2);
    const uint32_t theirs = __shfl_xor_sync(~0u, odd ? low : high, 1);
    const uint2 four = {odd ? theirs : low, odd ? high : theirs};
    if (part.Offset(i) / 64 * 64 < room)
      __stcs(reinterpret_cast<uint2*>(out + part.Offset(i)), four);
  }
  return MergeLanes(excess, kQuad).values[0];
}

// A map's slope without its scale. Its division is done once, which the compiler would not see to.
class CapSlope {
 public:
  __device__ explicit CapSlope(const LogitMap& map)
      : inverse_(map.softcap == 0 ? 0 : 1 / map.softcap) {}

  // It stays finite where a logit has been masked.
  __device__ float operator()(float logit) const {
    const float tanh = logit * inverse_;
    return Max(1 - tanh * tanh, 0.f);
  }

 private:
  float inverse_;
};

// Stores the logits in float32, for a row kernel that then need not find their softmax.
struct KeepLogits {
  int vocab;
  int stride;
  int tiles;
  float sharpness;
  LogitMap map;
  float* logits;        // [rows, stride]
  ExpSum<float>* sums;  // [rows, tiles]

  __device__ __forceinline__ void operator()(RowFragment& part) const {
    Map(part, map, vocab);
    float* const out = logits + part.row * stride + part.first;
    const int room = part.live ? stride - part.first : 0;
#pragma unroll
    for (int i = 0; i < part.kCount; i += 2) {
      if (part.Offset(i) / 64 * 64 < room)
        __stcs(reinterpret_cast<float2*>(out + part.Offset(i)), {part.z[i], part.z[i + 1]});
    }
    if ((part.tile + 1) * kTileColumns > vocab)
      Mask(part, -FLT_MAX, [&](int column, float) { return column >= vocab; });
    const ExpSum<float> sum = Exponentiate(part, sharpness).exp;
    if (part.live && threadIdx.x % kQuad == 0) sums[part.row * tiles + part.tile] = sum;
  }
};

// For a loss whose G is a multiple of softmax - one_hot: stores exp((z - base) sharpness) times
// the softcap's slope in bf16, which is G but for a factor for the row and the label's own entry.
// The label is left out of the sums, so that 1 - q does not cancel.
struct KeepExponentials {
  int vocab;
  int stride;
  int tiles;
  float sharpness;
  LogitMap map;
  const int32_t* labels;  // [rows]
  const float* guesses;   // [rows]: the labels' logits, to within rounding.
  float* label_logits;    // [rows]
  __nv_bfloat16* grad;    // [rows, stride], or null.
  TileSums* sums;         // [rows, tiles]

  // The base of a tile, or of a row, with that maximum. All tiles share the guess unless they would
  // come near to overflow, in the GEMMs that follow too.
  __device__ float Base(float max, float guess) const {
    return (max - guess) * sharpness <= 40 ? guess : max;
  }

  template <bool kMapped>
  __device__ __forceinline__ void Visit(RowFragment& part) const {
    if constexpr (kMapped) Map</*kQuickCap=*/true>(part, map, vocab);
    const int label = part.live ? labels[part.row] : -1;
    const float guess = part.live ? guesses[part.row] : 0;
    const bool last = (part.tile + 1) * kTileColumns > vocab;
    if (last) Mask(part, 0, [&](int column, float) { return column >= vocab; });
    Sums<float, 1> logits = {};
#pragma unroll
    for (int i = 0; i < part.kCount; ++i) logits.values[0] += part.z[i];
    if (last || label / kTileColumns == part.tile) {
      float label_logit = 0;
      Mask(part, -FLT_MAX, [&](int column, float z) {
        if (column == label) label_logit = z;
        return column == label || column >= vocab;
      });
      if (part.live && label / kTileColumns == part.tile && label % 8 / 2 == threadIdx.x % kQuad)
        label_logits[part.row] = label_logit;
    }
    TileSums sum =
        kMapped ? Exponentiate(part, sharpness, CapSlope(map)) : Exponentiate(part, sharpness);
    sum.logits = MergeLanes(logits, kQuad).values[0];
    if (grad != nullptr) {
      sum.excess =
          StoreRounded(part, Exp(sum.exp.max - Base(sum.exp.max, guess), sharpness), grad, stride);
    }
    if (part.live && threadIdx.x % kQuad == 0) sums[part.row * tiles + part.tile] = sum;
  }
};

// One kernel for both cases would spill registers.
template <bool kMapped>
struct ExponentialsVisitor {
  KeepExponentials keep;

  __device__ __forceinline__ void operator()(RowFragment& part) const { keep.Visit<kMapped>(part); }
};

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_CUDA_TILE_SOFTMAX_CUH_
