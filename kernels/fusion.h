// When Hopper's fused projections (cuda/project_hopper.cu) apply, and what memory they take. A
// schedule must know that without a device.

#ifndef LOSSD_KERNELS_FUSION_H_
#define LOSSD_KERNELS_FUSION_H_

#include <cstdint>
#include <variant>

#include "lossd/kernels/losses/row_function.h"
#include "lossd/kernels/matrix.h"

namespace lossd::kernels {

inline constexpr int kTileColumns = 192;
inline constexpr int kSwizzledTiles = 4;  // A GEMM of many rows pays for whole groups of this many.

constexpr int TilesOf(int64_t vocab) { return static_cast<int>(CeilDiv(vocab, kTileColumns)); }

// What a fused projection needs for each row, to keep its tiles' sums. Against a teacher it keeps
// the logits too, and so fewer sums.
constexpr int64_t TileRowBytes(int64_t vocab, bool against_teacher) {
  return int64_t{TilesOf(vocab)} * (against_teacher ? 16 : 28) + 32;
}

// Whether this operand of a projection, the rows or the weight, can go through the fused kernels.
inline bool CanFuse(const Matrix& operand) {
  return operand.dtype == DType::kBFloat16 && operand.is_aligned() && operand.cols % 8 == 0;
}

// Whether they also score the rows, so that no logits reach memory.
inline bool NeedsNoLogits(const RowFunction& function, const Matrix& weight) {
  const auto is_plain = [](const auto& chosen) {
    if constexpr (requires { chosen.is_plain(); }) return chosen.is_plain();
    return false;
  };
  return std::visit(is_plain, function) && CanFuse(weight);
}

}  // namespace lossd::kernels

#endif  // LOSSD_KERNELS_FUSION_H_
