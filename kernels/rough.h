// When Precision::kFast projects in int8, and what memory that takes. It is for Hopper alone, and
// cuda/rough.cuh has the method.

#ifndef LOSSD_KERNELS_ROUGH_H_
#define LOSSD_KERNELS_ROUGH_H_

#include <cstdint>
#include <variant>

#include "lossd/kernels/fusion.h"
#include "lossd/kernels/losses/row_function.h"
#include "lossd/kernels/matrix.h"

namespace lossd::kernels {

// With fewer rows, rounding the heads takes longer than it saves. With fewer columns, a large share
// of them would be projected exactly in any case.
inline constexpr int64_t kMinRoughRows = 512;
inline constexpr int64_t kMinRoughVocab = 8192;
inline constexpr int64_t kMaxRoughHidden = 16384;
inline constexpr int64_t kMaxRoughSliceRows = 2048;

// The estimate of the errors holds for gradients that are smooth in the probabilities, and has been
// checked up to a temperature of 2.
inline bool ToleratesRoughLogits(const RowFunction& function) {
  return !std::holds_alternative<DistillationRow<Pointwise<TvdTerm>>>(function) &&
         !std::holds_alternative<DistillationRow<CosineDistance>>(function) &&
         SharpnessOf(function) >= 0.5F;
}

// Of the rows or the weight.
inline bool CanRound(const Matrix& operand) {
  return CanFuse(operand) && operand.cols % 16 == 0 && operand.cols <= kMaxRoughHidden;
}

// The RoughMemory of a call is this much for each of its heads.
constexpr int64_t RoughBytes(int64_t vocab, int64_t hidden) {
  const int64_t tiles = TilesOf(vocab);
  return (tiles * kTileColumns + kMaxRoughSliceRows) * (hidden + 8) +
         kMaxRoughSliceRows * (tiles * 16 + 32) + 6 * hidden + 4096;
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_ROUGH_H_
